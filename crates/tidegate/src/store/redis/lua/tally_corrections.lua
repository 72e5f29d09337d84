-- Corrects a tally afterwards: records a cost that need not fit, perhaps as of an earlier time, or
-- takes one back.

local buckets, layout, step = require('buckets'), require('layout'), require('tally')
local pack, read = struct.pack, struct.unpack

local SHORT, SHORT_BYTES = layout.SHORT, layout.SHORT_BYTES
local MORE, LONG, LONG_BYTES = layout.MORE, layout.LONG, layout.LONG_BYTES
-- So many chunks hold any failure rule's log.
local WHOLLY_SEARCHED = 24
-- A cost from before so many chunks is recorded with the oldest hit of those.
local SEARCHED_TO_BACKDATE = 8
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

-- Gives a value whose buckets from the chunk `searched` on are replaced by those listed. They all go into
-- the value itself.
---@param value string
---@param used number
---@param searched integer
---@param stamps number[]
---@param amounts number[]
---@param before number the stamp of the bucket before them
---@return string
local function with_buckets(value, used, searched, stamps, amounts, before)
  local expires, newest = read(SHORT, value)
  local oldest, first, skip, _ = 0, 0, 0, nil ---@type number, integer, integer, any
  if #value > SHORT_BYTES then
    _, oldest, _, first, _, skip = read(MORE, value, SHORT_BYTES + 1)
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
  local head = pack(LONG, expires, stamps[last], used, amounts[last], oldest, before, first, searched, skip)
  return head .. table.concat(run)
end

-- Adds a cost to a sliding tally that has later hits.
---@param value string
---@param slice number
---@param cost number
---@param since number
---@param shard Shard
---@param field string
---@return string
local function insert(value, slice, cost, since, shard, field)
  local _, newest, used = read(SHORT, value)
  local slice_start = since - since % slice
  local searched, stamps, amounts, before = 0, { newest }, { used }, 0 ---@type integer, number[], number[], number
  if #value > SHORT_BYTES then
    local _, _, _, first, limit = read(MORE, value, SHORT_BYTES + 1)
    searched = limit
    for index = limit - 1, math.max(first, limit - SEARCHED_TO_BACKDATE), -1 do
      if buckets.last_stamp(shard, field, index) < slice_start then
        break
      end
      searched = index --[[@as integer]]
    end
    stamps, amounts, before = list(value, searched, shard, field)
    buckets.drop_chunks(shard, field, searched, limit)
    if searched > first and before >= since then
      since, slice_start = stamps[1], stamps[1]
    end
  end
  local later = 1
  while stamps[later] < since do
    later = later + 1
  end
  if stamps[later] < slice_start + slice then
    amounts[later] = amounts[later] + cost
  elseif later > 1 and stamps[later - 1] >= slice_start then
    stamps[later - 1], amounts[later - 1] = since, amounts[later - 1] + cost
  else
    table.insert(stamps, later, since)
    table.insert(amounts, later, cost)
  end
  return with_buckets(value, used + cost, searched, stamps, amounts, before)
end

-- Records a cost as of `since`, if it would still count.
---@param value string|false
---@param terms Terms
---@param cost number
---@param since number
---@param now number
---@param shard Shard
---@param field string
---@return string|false
function M.backdate(value, terms, cost, since, now, shard, field)
  local is_calendar = not (terms.slice or terms.fixed)
  if is_calendar then
    return since >= terms.hit and M.force(value, terms, cost, now, shard, field) or value
  elseif now >= since + terms.period then
    return value
  end
  local _, newest, used = 0, since, 0 ---@type number, number, number
  if value then
    _, newest, used = read(SHORT, value)
  end
  if terms.fixed then
    -- A fixed window starts with its first hit.
    local start = math.min(since, newest)
    return pack(SHORT, start + terms.period, start, used + cost)
  elseif value and since < newest then
    return insert(value, terms.slice --[[@as number]], cost, since, shard, field)
  end
  local earlier = setmetatable({ hit = since }, { __index = terms }) --[[@as Terms]]
  return M.force(value, earlier, cost, now, shard, field)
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
  local _, _, _, first, limit = read(MORE, value, SHORT_BYTES + 1)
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
  return used > 0 and with_buckets(value, used, searched, stamps, amounts, before)
end

return M
