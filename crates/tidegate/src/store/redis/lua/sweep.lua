-- Deletes some expired counters and receipts of one shard, if it is time. The cursor is kept in the hash, so
-- the nodes share the work. `sweeper.rs` reads the reply as a `Sweep`.

local store, buckets = require('shard'), require('buckets')
local pack, read = struct.pack, struct.unpack

local PROGRESS, PROGRESS_LAYOUT = 'sweep', '<I6s'
-- A fence looks like a counter, as far as this script reads.
local COUNTER_FIELD_BYTES, RECEIPT_FIELD_BYTES = 14, 16
local FIELDS_PER_STEP = 500
-- Between the steps of a pass, and between passes. The first shard's must be well within its slack.
local STEP_PAUSE, PASS_PAUSE, FIRST_SHARD_PAUSE = 1000, 15000, 4000

local given, estimate, shard_count, slack, records_count = read('<ddHI4B', ARGV[1])
local shown, is_time_read = require('clock')(given, estimate)
-- If Redis's clock has jumped, the estimate has not. Each test goes by the time that deletes less.
local now, latest = math.min(shown, estimate), math.max(shown, estimate)
local shard = store.open(KEYS[1], { PROGRESS, '' })
-- The first shard stays while a node runs, to tell other nodes the number of shards.
if records_count == 1 then
  shard.needed = now
elseif shard.shards == 0 then
  return { 0, PASS_PAUSE, now, 0, 0 }
end
local was_swept = shard.values[1] and 1 or 0

local due, cursor = 0, '0' ---@type number, string
if shard.values[1] then
  due, cursor = read(PROGRESS_LAYOUT, shard.values[1] --[[@as string]])
end
if now >= due or due > now + PASS_PAUSE then
  local found = redis.call('HSCAN', shard.key, cursor, 'COUNT', FIELDS_PER_STEP)
  local items, expired, others = found[2], 0, {}
  shard.others = others
  for index = 1, #items, 2 do
    local field, value = items[index], items[index + 1]
    local bytes = #field
    if bytes == COUNTER_FIELD_BYTES then
      local expires, stamp = read('<I6I6', value)
      if now >= expires or stamp > latest and is_time_read and require('dated_ahead')(value, latest) then
        buckets.forget(value, shard, field)
        others[field], expired = false, expired + 1
      end
    elseif bytes == RECEIPT_FIELD_BYTES and now >= read('<I6', value) then
      others[field], expired = false, expired + 1
    end
  end
  -- The more that has expired the shorter the pause, and none at a half: garbage stays below
  -- that, and a quiet store costs little.
  local idle = math.max(0, 1 - 4 * expired / math.max(#items, 1))
  local pause = records_count == 1 and FIRST_SHARD_PAUSE or PASS_PAUSE
  if found[1] ~= '0' then
    -- A large hash must be emptied in steps, not dropped at once.
    shard.needed, pause = now, STEP_PAUSE
  end
  due = now + math.floor(pause * idle * idle)
  shard.values[1] = pack(PROGRESS_LAYOUT, due, found[1])
end
-- A full Redis lets a script write only once it has deleted, and sweeping is what frees it.
redis.call('HDEL', shard.key, '')
store.commit(shard, now, shard_count, slack)
return { shard.shards, due - now, now, was_swept, math.max(shard.backstop - slack, 0) }
