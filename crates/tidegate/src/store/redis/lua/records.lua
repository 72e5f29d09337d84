-- Makes changes to the records, tells the other nodes, and adds to the audit trails. Each change
-- is seven arguments; `records.rs` writes them. Replies with 1 or 0 for each: whether it was made.

local clock, store = require('clock'), require('shard')
local call = redis.call

local RECORDS, EXPIRIES, CHANGES, SECRETS = KEYS[1], KEYS[2], KEYS[3], KEYS[6]
local FORMAT = '1'
-- The fields of the hash that are no records: `format`; `head`, the id of the latest change; and
-- `generation`, that of the first.
local OTHER_FIELDS = 3
-- A node that falls further behind reads all the records again.
local CHANGES_KEPT = 60000
-- A node that finds the records gone puts its own back, so one that was cut off must not.
local EMPTY_KEPT = 86400000
local AUDIT_KEPT = 366 * 86400000

local now, trail_length = clock(ARGV[1] + 0), ARGV[2]
local meta = call('HMGET', RECORDS, 'format', 'head')
if meta[1] and meta[1] ~= FORMAT then
  return store.unknown_format(RECORDS, meta[1], FORMAT)
end

-- An entry of the stream names the one before it, so that a node can tell if it has missed any.
local made, news = {}, { 'after', meta[2] or '' }
for at = 3, #ARGV, 7 do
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
    call('PEXPIRE', KEYS[4 + trail], AUDIT_KEPT)
    call('PEXPIRE', SECRETS, AUDIT_KEPT)
  end
  made[#made + 1] = makes and 1 or 0
end
if #news == 2 then
  return made
end

local oldest = string.format('%.0f', clock(0) - CHANGES_KEPT)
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
-- Unless a record has no end, the keys go after the last one.
local all_expire = call('HLEN', RECORDS) - OTHER_FIELDS == call('ZCARD', EXPIRIES)
local last = call('ZRANGE', EXPIRIES, -1, -1, 'WITHSCORES')[2] or now
for _, key in ipairs({ RECORDS, EXPIRIES }) do
  if all_expire then
    call('PEXPIRE', key, string.format('%.0f', math.max(last - now, 0) + EMPTY_KEPT))
  else
    call('PERSIST', key)
  end
end
return made
