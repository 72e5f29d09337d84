-- Adds to the figures on the traffic. For each key the arguments are its kind, how long it lasts, the
-- most members that it holds, and how many pairs of a member and its value follow.

local call = redis.call

local at = 1 ---@type integer
for _, key in ipairs(KEYS) do
  local kind, life, most, count = ARGV[at], ARGV[at + 1], ARGV[at + 2] + 0, math.floor(ARGV[at + 3] + 0)
  local has_room = kind ~= 'notes' or call('HLEN', key) < most
  for pair = at + 4, has_room and at + 3 + 2 * count or 0, 2 do
    local member, value = ARGV[pair], ARGV[pair + 1]
    if kind == 'counts' then
      call('HINCRBY', key, member, value)
    elseif kind == 'ranks' then
      call('ZINCRBY', key, value, member)
    else
      call('HSET', key, member, value)
    end
  end
  if kind == 'ranks' then
    call('ZREMRANGEBYRANK', key, 0, -most - 1)
  end
  call('PEXPIRE', key, life)
  at = at + 4 + 2 * count
end
return 0
