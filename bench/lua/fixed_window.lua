-- The baseline fixed or calendar window: a number that expires. Replies as the token bucket does.

local count, cost = ARGV[1] + 0, ARGV[3] + 0
local used = redis.call('INCRBY', KEYS[1], ARGV[3])
if used == cost then
  redis.call('PEXPIRE', KEYS[1], ARGV[2])
end
return { used <= count and 1 or 0, math.max(count - used, 0), redis.call('PTTL', KEYS[1]) }
