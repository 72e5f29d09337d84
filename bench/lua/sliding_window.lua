-- The baseline sliding window: one call, one key, and a packed total with its buckets, of which
-- only the two ends are read. Replies as the baseline token bucket does.

local count, period, cost = ARGV[1] + 0, ARGV[2] + 0, ARGV[3] + 0
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local slice = period / 20

local value = redis.call('GET', KEYS[1]) or '\0\0\0\0'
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
value = struct.pack('<I4', used + cost) .. value:sub(first, last) .. struct.pack('<I6I4', now, part)
redis.call('SET', KEYS[1], value, 'PX', ARGV[2])
return { 1, count - used - cost, 0 }
