-- Finds out what became of a call of `decide.lua` whose reply was lost. If the call has changed anything,
-- it gives that reply. If not, it gives nothing, and stores a fence that stops the call should that still
-- arrive. It has the call's keys; `counters.rs` writes its arguments.

local layout, store = require('layout'), require('shard')

local given, estimate, shard_count, slack, fence = struct.unpack('<ddHI4c14', ARGV[1])
local reply_start = layout.EXPIRY_BYTES + #fence + 1
local can_fence = true
for index, key in ipairs(KEYS) do
  local receipt = redis.pcall('HGET', key, ARGV[2])
  if type(receipt) == 'table' then
    if not receipt.err:find('^WRONGTYPE') then
      return receipt
    end
    -- A key of the wrong type stops the call as a fence does.
    can_fence = can_fence and index > 1
  elseif receipt and receipt:sub(layout.EXPIRY_BYTES + 1, reply_start - 1) == fence then
    return receipt:sub(reply_start)
  end
end

if not can_fence then
  return false
end

local now = require('clock')(given, estimate)
local shard = store.open(KEYS[1], { fence, '' })
-- The hash may be new. A call does not linger in a network for longer than this keeps it.
shard.needed = now + 60000
shard.values[1] = struct.pack(layout.SHORT, now + layout.RECEIPT_LIFE, 0, 0)
-- A full Redis lets a script write only once it has deleted.
redis.call('HDEL', shard.key, '')
store.commit(shard, now, shard_count, slack)
return false
