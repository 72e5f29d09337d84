-- The baseline sliding log: a list of the newest times. Replies as the token bucket does.

local count, period = ARGV[1] + 0, ARGV[2] + 0
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local oldest = redis.call('LINDEX', KEYS[1], count - 1)
if oldest and oldest + period > now then
  return { 0, 0, oldest + period - now }
end
local length = redis.call('LPUSH', KEYS[1], string.format('%.0f', now))
if oldest then
  redis.call('RPOP', KEYS[1])
end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return { 1, math.max(count - length, 0), 0 }
