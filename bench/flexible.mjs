// Loads rate-limiter-flexible for one round. Arguments: Redis's port, callers, keys and seconds.
// Prints the decisions, the seconds, its CPU µs, and the p50 and p99 latency in µs.

import { Redis } from "ioredis";
import { RateLimiterRedis } from "rate-limiter-flexible";

const [port, callers, keys, seconds] = process.argv.slice(2).map(Number);
const storeClient = new Redis({ host: "127.0.0.1", port, enableAutoPipelining: true });
const limiter = new RateLimiterRedis({ storeClient, points: 1000, duration: 3600 });

/**
 * @param {number} milliseconds
 * @returns {Promise<number[]>} the latency of each decision
 */
async function load(milliseconds) {
  /** @type {number[]} */
  const latencies = [];
  const end = performance.now() + milliseconds;
  const caller = async () => {
    for (let before = performance.now(); before < end;) {
      await limiter.consume(`user-${Math.floor(Math.random() * keys)}`);
      const after = performance.now();
      latencies.push(after - before);
      before = after;
    }
  };
  await Promise.all(Array.from({ length: callers }, caller));
  return latencies;
}

// The first second warms the compiler.
await load(1000);
const cpu = process.cpuUsage();
const latencies = await load(seconds * 1000);
const { user, system } = process.cpuUsage(cpu);
latencies.sort((a, b) => a - b);
const percentiles = [0.5, 0.99].map((share) => latencies[Math.floor(latencies.length * share)] * 1000);
console.log(latencies.length, seconds, user + system, ...percentiles);
storeClient.disconnect();
