-- Records that a node is alive, or with no JSON that it has left. Replies with the secret of the
-- fleet's mask, which is the caller's if there is none yet. If asked, the JSON of every node that
-- has been heard from within the given time follows.

local call = redis.call

local NODES, GONE = KEYS[1], 10000
local SECRETS, SECRETS_KEPT = KEYS[2], 60000
local id, json, within, own_secret = ARGV[1], ARGV[2], ARGV[3] + 0, ARGV[4]
local now = require('clock')(0)

if json == '' then
  call('HDEL', NODES, id)
else
  call('HSET', NODES, id, string.format('%.0f ', now) .. json)
  call('PEXPIRE', NODES, GONE)
end

call('HSETNX', SECRETS, 'mask', own_secret)
-- `records.lua` makes the secret last as long as the audit trails, whose entries are masked with it.
call('PEXPIRE', SECRETS, SECRETS_KEPT, 'NX')
call('PEXPIRE', SECRETS, SECRETS_KEPT, 'GT')
local heard = { call('HGET', SECRETS, 'mask') } ---@type string[]
local all = within > 0 and call('HGETALL', NODES) or {}
for at = 1, #all, 2 do
  local seen, node = all[at + 1]:match('(%d+) (.*)')
  if now - seen > GONE then
    call('HDEL', NODES, all[at])
  elseif now - seen <= within then
    heard[#heard + 1] = node
  end
end
return heard
