-- Corrects a tally afterwards: records a cost that need not fit, or takes one back.

local buckets, layout, step = require('buckets'), require('layout'), require('tally')
local pack, read = struct.pack, struct.unpack

local SHORT, SHORT_BYTES = layout.SHORT, layout.SHORT_BYTES
local MORE, LONG, LONG_BYTES = layout.MORE, layout.LONG, layout.LONG_BYTES
-- So many chunks hold any failure rule's log.
local WHOLLY_SEARCHED = 24
-- Stands for the time of the newest hits.
local NEWEST = 2 ^ 48

local M = {}

-- Gives the value with the cost recorded, whether or not it fits.
---@param value string|false
---@param terms Terms
---@param cost number
---@param now number
---@param shard Shard
---@param field string
---@return string|false
function M.force(value, terms, cost, now, shard, field)
  local roomy = setmetatable({ capacity = math.huge }, { __index = terms }) --[[@as Terms]]
  return (select(6, step(value, roomy, cost, now, shard, field)))
end

-- Lists the stamps and amounts of a value's buckets, from those of the chunk `first` on. Also gives
-- the stamp of the bucket before them.
---@param value string
---@param first integer
---@param shard Shard
---@param field string
---@return number[] stamps, number[] amounts, number before
local function list(value, first, shard, field)
  local _, newest, _, part, _, stamp, oldest_chunk, limit, skip = read(LONG, value)
  local runs, amounts, gaps, stamps = {}, {}, {}, {} ---@type string[], number[], number[], number[]
  for index = first, limit - 1 do
    local chunk = buckets.chunk(shard, field, index)
    runs[#runs + 1] = chunk:sub(buckets.CHUNK_BYTES + 1 + (index == oldest_chunk and skip or 0))
  end
  local run, at = table.concat(runs) .. value:sub(LONG_BYTES + 1), 1
  while at <= #run do
    local index = #amounts + 1
    amounts[index], gaps[index], at = buckets.read(run, at)
    stamps[index] = 0
  end
  for index = #amounts, 1, -1 do
    stamps[index], stamp = stamp, stamp - gaps[index]
  end
  stamps[#amounts + 1] = newest
  amounts[#amounts + 1] = part
  return stamps, amounts, stamp
end

-- Takes back a cost that was recorded at `since`, if its bucket is still there. In a very long log
-- only the newest chunks are searched, so that no call scans it.
---@param value string
---@param terms Terms
---@param cost number
---@param since number
---@param shard Shard
---@param field string
---@return string|false
function M.take_back(value, terms, cost, since, _, shard, field)
  local expires, newest, used = read(SHORT, value)
  local slice = terms.slice
  if #value == SHORT_BYTES then
    local is_its = since == NEWEST or not slice and newest <= since
      or slice and newest >= since and newest - newest % slice <= since
    return not is_its and value or used > cost and pack(SHORT, expires, newest, used - cost)
  end
  local _, oldest, _, first, limit, skip = read(MORE, value, SHORT_BYTES + 1)
  local searched = math.max(first, limit - (limit - first > WHOLLY_SEARCHED and 1 or WHOLLY_SEARCHED)) --[[@as integer]]
  local stamps, amounts, before = list(value, searched, shard, field)
  local found = 1
  while found <= #stamps and stamps[found] < since do
    found = found + 1
  end
  local lowest = found
  if since == NEWEST then
    -- The value keeps a bucket of its own while it has chunks that were not searched.
    found, lowest = #stamps, searched == first and 1 or 2
  elseif found > #stamps or stamps[found] - stamps[found] % slice > since then
    return value
  end

  buckets.drop_chunks(shard, field, searched, limit)
  for index = found, lowest, -1 do
    local taken = math.min(cost, amounts[index])
    cost, used, amounts[index] = cost - taken, used - taken, amounts[index] - taken
    if amounts[index] > 0 then
      break
    end
    table.remove(stamps, index)
    table.remove(amounts, index)
  end
  if used == 0 then
    return false
  end
  if searched == first then
    oldest, before, skip = stamps[1], stamps[1], 0
  end
  local last, run = #stamps, {}
  for index = 1, last - 1 do
    run[index], before = buckets.pack(amounts[index], stamps[index] - before), stamps[index]
  end
  expires = expires - newest + stamps[last]
  if oldest == stamps[last] then
    return pack(SHORT, expires, oldest, used)
  end
  value = pack(LONG, expires, stamps[last], used, amounts[last], oldest, before, first, searched, skip)
  return value .. table.concat(run)
end

return M
