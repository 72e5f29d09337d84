-- Makes changes to the records, tells the other nodes, and adds to the audit trails. Each change
-- is seven arguments; `records.rs` writes them. Replies with 1 or 0 for each: whether it was made.
--
-- The records and the trails have no expiry, since a `volatile` eviction policy takes keys that do.

local clock, store = require('clock'), require('shard')
local call = redis.call

local RECORDS, EXPIRIES, CHANGES, SECRETS = KEYS[1], KEYS[2], KEYS[3], KEYS[6]
local FORMAT = '1'
-- A node that falls further behind reads all the records again.
local CHANGES_KEPT = 60000

local estimate, trail_length = ARGV[2] + 0, ARGV[3]
-- If Redis's clock has jumped ahead, the estimate has not.
local now = math.min(clock(ARGV[1] + 0, estimate), estimate)
-- Besides the records, the hash has `format`; `head`, the id of the latest change; and `generation`,
-- that of the first.
local meta = call('HMGET', RECORDS, 'format', 'head')
if meta[1] and meta[1] ~= FORMAT then
  return store.unknown_format(RECORDS, meta[1], FORMAT)
end

-- An entry of the stream names the one before it, so that a node can tell if it has missed any.
local made, news = {}, { 'after', meta[2] or '' }
for at = 4, #ARGV, 7 do
  local id, value, ends, expires = ARGV[at], ARGV[at + 1], ARGV[at + 2], ARGV[at + 3]
  local yields_after, trail, entry = ARGV[at + 4], ARGV[at + 5], ARGV[at + 6]
  local makes = true
  if id ~= '' then
    local present = call('HGET', RECORDS, id)
    makes = present and present:match('%d+') + 0 <= yields_after + 0 or not present and value ~= ''
  end
  if makes and id ~= '' then
    value = value ~= '' and ends .. ' ' .. value or ''
    if value == '' then
      call('HDEL', RECORDS, id)
    else
      call('HSET', RECORDS, id, value)
    end
    if expires == '' then
      call('ZREM', EXPIRIES, id)
    else
      call('ZADD', EXPIRIES, expires, id)
    end
    news[#news + 1] = id
    news[#news + 1] = value
  end
  if makes and entry ~= '' then
    call('XADD', KEYS[4 + trail], 'MAXLEN', trail_length, '*', 'entry', entry)
    call('PERSIST', SECRETS)
  end
  made[#made + 1] = makes and 1 or 0
end
if #news == 2 then
  return made
end

-- The id of the change before this one starts with its time.
local oldest = string.format('%.0f', math.max((meta[2] or '0'):match('%d+') - CHANGES_KEPT, 0))
local head = call('XADD', CHANGES, 'MINID', '~', oldest, '*', unpack(news))
call('HSET', RECORDS, 'format', FORMAT, 'head', head)
call('HSETNX', RECORDS, 'generation', head)
call('PEXPIRE', CHANGES, CHANGES_KEPT)

-- Each write clears away more expired records than it adds. Nodes drop their copies themselves.
local expired = call('ZRANGEBYSCORE', EXPIRIES, 0, string.format('%.0f', now), 'LIMIT', 0, #news + 20)
if #expired > 0 then
  call('HDEL', RECORDS, unpack(expired))
  call('ZREM', EXPIRIES, unpack(expired))
end
return made
