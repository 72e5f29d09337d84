-- Records that a node is alive, or with no JSON that it has left. Replies with the secret of the
-- fleet's mask, which is the caller's if there is none yet. If asked, the JSON of every node that
-- has been heard from within the given time follows.

local call = redis.call

local NODES, GONE = KEYS[1], 10000
local SECRETS, SECRETS_KEPT = KEYS[2], 60000
local RECORDS, EXPIRIES, OPERATORS_TRAIL, RULES_TRAIL = KEYS[3], KEYS[4], KEYS[5], KEYS[6]
local id, json, within, own_secret = ARGV[1], ARGV[2], ARGV[3] + 0, ARGV[4]
local now = require('clock')(0, ARGV[5] + 0)

-- A full Redis lets a script write only once it has deleted, and a node must learn the fleet's size.
call('HDEL', NODES, id)
if json ~= '' then
  call('HSET', NODES, id, string.format('%.0f ', now) .. json)
  call('PEXPIRE', NODES, GONE)
end

call('HSETNX', SECRETS, 'mask', own_secret)
-- A `volatile` eviction policy takes keys that have an expiry, and a node from before an upgrade
-- gives these one each time that it writes.
for _, key in ipairs({ RECORDS, EXPIRIES, OPERATORS_TRAIL, RULES_TRAIL }) do
  call('PERSIST', key)
end
-- The entries of the audit trails are masked with the secret, so it stays with them. `records.lua` keeps
-- it too, in case a node stops between its first entry and its next heartbeat.
local function has_entries(trail)
  return redis.pcall('XRANGE', trail, '-', '+', 'COUNT', 1)[1] ~= nil
end
if has_entries(OPERATORS_TRAIL) or has_entries(RULES_TRAIL) then
  call('PERSIST', SECRETS)
else
  call('PEXPIRE', SECRETS, SECRETS_KEPT)
end
local heard = { call('HGET', SECRETS, 'mask') } ---@type string[]
local all = within > 0 and call('HGETALL', NODES) or {}
for at = 1, #all, 2 do
  local seen, node = all[at + 1]:match('(%d+) (.*)')
  -- The clock may have been set back since.
  local silence = math.abs(now - seen)
  if silence > GONE then
    call('HDEL', NODES, all[at])
  elseif silence <= within then
    heard[#heard + 1] = node
  end
end
return heard
