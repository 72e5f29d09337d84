// A login that Tidegate guards, with nothing but Node.
//
//   tidegate serve &
//   node login.mjs &
//   curl -i http://127.0.0.1:3000/login -d 'account=alice&password=guess'

import { createServer } from "node:http";
import { text } from "node:stream/consumers";

const GATE = process.env.TIDEGATE_URL ?? "http://127.0.0.1:8081";

/**
 * @param {string} path
 * @param {object} fields
 */
function gate(path, fields) {
  const headers = { "Content-Type": "application/json" };
  return fetch(GATE + path, {
    method: "POST",
    headers,
    body: JSON.stringify(fields),
    signal: AbortSignal.timeout(5000),
  });
}

/**
 * @param {string} address
 * @param {string} account
 * @param {string} password
 * @returns {Promise<[number, Record<string, string>]>} the status and headers to answer with
 */
async function logIn(address, account, password) {
  // Asking first reserves the attempt, so guesses sent in parallel gain nothing.
  const check = await gate("/v1/check", { ip: address, attrs: { step: "login", account } });
  const { ticket } = /** @type {{ ticket?: string }} */ (await check.json());
  if (!check.ok) {
    const wait = check.headers.get("Retry-After");
    return [check.status, wait ? { "Retry-After": wait } : {}];
  }

  const isRight = account === "alice" && password === "tide"; // your own check
  if (ticket) {
    await gate("/v1/report", { ticket, outcome: isRight ? "success" : "failure" });
  }
  return [isRight ? 200 : 401, {}];
}

createServer(async (request, response) => {
  try {
    const address = request.socket.remoteAddress ?? "";
    const form = new URLSearchParams(await text(request));
    const [status, headers] = await logIn(address, form.get("account") ?? "", form.get("password") ?? "");
    response.writeHead(status, headers).end();
  } catch (error) {
    console.error(error);
    response.writeHead(503).end();
  }
}).listen(Number(process.env.PORT ?? 3000), "127.0.0.1");
