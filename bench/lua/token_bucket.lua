-- The baseline token bucket: one call, one key, one packed value.
-- Replies with whether the request passes, what remains, and the wait in milliseconds.

local count, period, cost = ARGV[1] + 0, ARGV[2] + 0, ARGV[3] + 0
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local tokens = count
local value = redis.call('GET', KEYS[1])
if value then
  local counted, left = struct.unpack('<dd', value)
  tokens = math.min(count, left + math.max(0, now - counted) * count / period)
end
if tokens < cost then
  return { 0, tokens, math.ceil((cost - tokens) * period / count) }
end
redis.call('SET', KEYS[1], struct.pack('<dd', now, tokens - cost), 'PX', ARGV[2])
return { 1, tokens - cost, 0 }
