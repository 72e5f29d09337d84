-- The older buckets of a tally. They form a run, in which each is an amount and the time since the
-- one before. A long run moves out into a chunk: a field that never changes, and goes when its
-- buckets or its tally do.

local layout = require('layout')
local pack, read = struct.pack, struct.unpack

-- A chunk starts with the sum of its buckets and the stamp of its last.
local CHUNK, CHUNK_BYTES = '<I5I6', 11

local M = { CHUNK_BYTES = CHUNK_BYTES }

---@param amount number
---@param gap number
---@return string
function M.pack(amount, gap)
  if amount < 256 and gap < 16777216 then
    return pack('<BI3', amount, gap)
  end
  return pack('<BI5I5', 0, amount, gap)
end

---@param run string
---@param at integer
---@return number amount, number gap, integer after
function M.read(run, at)
  local amount, gap, after = read('<BI3', run, at)
  if amount == 0 then
    amount, gap, after = read('<I5I5', run, at + 1)
  end
  return amount, gap, after
end

---@param shard Shard
---@param field string
---@param index number
---@return string
function M.chunk(shard, field, index)
  local name = field .. pack('<I4', index)
  return shard.others and shard.others[name] or redis.call('HGET', shard.key, name)
end

-- Gives the stamp of a chunk's last bucket.
---@param shard Shard
---@param field string
---@param index number
---@return number
function M.last_stamp(shard, field, index)
  return (select(2, read(CHUNK, M.chunk(shard, field, index))))
end

---@param shard Shard
---@param field string
---@param index number
---@param chunk string|false
local function set_chunk(shard, field, index, chunk)
  shard.others = shard.others or {}
  shard.others[field .. pack('<I4', index)] = chunk
end

-- Passes buckets while they are stamped by `cutoff`, or add up to less than `wanted`.
---@param run string
---@param at integer
---@param stamp number that of the last bucket passed or, if none has been, of the first
---@param passed number
---@param cutoff number
---@param wanted number
---@return integer at, number stamp, number passed
local function walk_run(run, at, stamp, passed, cutoff, wanted)
  while at <= #run do
    local amount, gap, after = M.read(run, at)
    if passed > 0 then
      stamp = stamp + gap
    end
    if stamp > cutoff and passed + amount >= wanted then
      break
    end
    at, passed = after, passed + amount
  end
  return at, stamp, passed
end

-- Passes a value's buckets, oldest first, while they are stamped by `cutoff` or add up to less than
-- `wanted`. It goes through the chunks and the value's own run, and stops at the newest bucket.
---@param value string
---@param cutoff number
---@param wanted number
---@param shard Shard
---@param field string
---@return number stamp, number passed, integer first, integer skip
function M.walk(value, cutoff, wanted, shard, field)
  local _, newest, _, _, stamp, _, first, limit, skip = read(layout.LONG, value)
  local passed = 0 ---@type number
  local at
  while first < limit do
    local chunk = M.chunk(shard, field, first)
    local sum, last = read(CHUNK, chunk)
    if skip == 0 and (last <= cutoff or passed + sum < wanted) then
      stamp, passed = last, passed + sum
    else
      at, stamp, passed = walk_run(chunk, CHUNK_BYTES + 1 + skip, stamp, passed, cutoff, wanted)
      if at <= #chunk then
        return stamp, passed, first, at - CHUNK_BYTES - 1
      end
    end
    first, skip = first + 1, 0
  end
  at, stamp, passed = walk_run(value, layout.LONG_BYTES + 1, stamp, passed, cutoff, wanted)
  return at <= #value and stamp or newest, passed, first, at - layout.LONG_BYTES - 1
end

---@param shard Shard
---@param field string
---@param first number
---@param limit number
function M.drop_chunks(shard, field, first, limit)
  for index = first, limit - 1 do
    set_chunk(shard, field, index, false)
  end
end

-- Drops the chunks of a value that is about to go.
---@param value string
---@param shard Shard
---@param field string
function M.forget(value, shard, field)
  if #value >= layout.LONG_BYTES then
    local _, _, _, first, limit = read(layout.MORE, value, layout.SHORT_BYTES + 1)
    M.drop_chunks(shard, field, first, limit)
  end
end

-- Moves a run out into the chunk at `index`.
---@param run string
---@param last number the stamp of its last bucket
---@param shard Shard
---@param field string
---@param index number
function M.add_chunk(run, last, shard, field, index)
  local _, _, sum = walk_run(run, 1, 0, 0, -1, math.huge)
  set_chunk(shard, field, index, pack(CHUNK, sum, last) .. run)
end

return M
