-- The baseline sliding window: one call, and for each rule a key that holds a packed total with its
-- buckets, of which only the two ends are read. With several keys, the last is a ban's.
-- Replies as the token bucket does.

local count, period, cost = ARGV[1] + 0, ARGV[2] + 0, ARGV[3] + 0
local rules = #KEYS
if rules > 1 then
  if redis.call('EXISTS', KEYS[rules]) == 1 then
    return { 0, 0, redis.call('PTTL', KEYS[rules]) }
  end
  rules = rules - 1
end
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local slice, values, most = period / 20, {}, 0

for rule = 1, rules do
  local value = redis.call('GET', KEYS[rule]) or '\0\0\0\0'
  local used, first = struct.unpack('<I4', value)
  local last, oldest = #value, now
  while first <= last do
    local stamp, amount, after = struct.unpack('<I6I4', value, first)
    if stamp + period > now then
      oldest = stamp
      break
    end
    used, first = used - amount, after
  end
  if used + cost > count then
    return { 0, count - used, oldest + period - now }
  end

  local part = cost
  if first <= last then
    local stamp, amount = struct.unpack('<I6I4', value, last - 9)
    if stamp >= now - now % slice then
      part, last = amount + cost, last - 10
    end
  end
  values[rule] = struct.pack('<I4', used + cost) .. value:sub(first, last) .. struct.pack('<I6I4', now, part)
  most = used > most and used or most
end
for rule = 1, rules do
  redis.call('SET', KEYS[rule], values[rule], 'PX', ARGV[2])
end
return { 1, count - most - cost, 0 }
