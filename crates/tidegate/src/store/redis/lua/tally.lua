-- The atomic step of the window algorithms: the twin of `Counter` in Rust.
--
-- A value is its expiry, the newest bucket's stamp and the total. With several buckets it goes on
-- with the newest's amount, the stamps of the oldest and the second newest, which chunks are in
-- use, and a run of the older buckets, each an amount and the time since the one before. A long
-- run moves out into a chunk: a field that never changes, and goes when its buckets or value do.

local store = require('shard')
local pack, read = struct.pack, struct.unpack

local SHORT, SHORT_BYTES = '<I6I6I5', 17
local MORE, LONG, LONG_BYTES = '<I5I6I6I4I4I2', '<I6I6I5I5I6I6I4I4I2', 44
-- A chunk starts with the sum of its buckets and the stamp of its last.
local CHUNK, CHUNK_BYTES = '<I5I6', 11
local LONGEST_RUN = 512
-- So many chunks hold any failure rule's log.
local WHOLLY_SEARCHED = 24
-- Stands for the time of the newest hits.
local NEWEST = 2 ^ 48

local M = {}

---@param amount number
---@param gap number
---@return string
local function bucket(amount, gap)
  if amount < 256 and gap < 16777216 then
    return pack('<BI3', amount, gap)
  end
  return pack('<BI5I5', 0, amount, gap)
end

---@param run string
---@param at integer
---@return number amount, number gap, integer after
local function read_bucket(run, at)
  local amount, gap, after = read('<BI3', run, at)
  if amount == 0 then
    amount, gap, after = read('<I5I5', run, at + 1)
  end
  return amount, gap, after
end

---@param field string
---@param index number
---@return string
local function chunk_field(field, index)
  return field .. pack('<I4', index)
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
    local amount, gap, after = read_bucket(run, at)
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

-- The same from a value's oldest bucket, through its chunks and its own run, up to its newest.
---@param value string
---@param cutoff number
---@param wanted number
---@param shard Shard
---@param field string
---@return number stamp, number passed, integer first, integer skip
local function walk(value, cutoff, wanted, shard, field)
  local _, newest, _, _, stamp, _, first, limit, skip = read(LONG, value)
  local passed = 0 ---@type number
  local at
  while first < limit do
    local chunk = store.get(shard, chunk_field(field, first)) --[[@as string]]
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
  at, stamp, passed = walk_run(value, LONG_BYTES + 1, stamp, passed, cutoff, wanted)
  return at <= #value and stamp or newest, passed, first, at - LONG_BYTES - 1
end

---@param shard Shard
---@param field string
---@param first number
---@param limit number
local function drop_chunks(shard, field, first, limit)
  for index = first, limit - 1 do
    store.set(shard, chunk_field(field, index), false)
  end
end

-- Drops the chunks of a value that is about to go.
---@param value string
---@param shard Shard
---@param field string
function M.forget(value, shard, field)
  if #value >= LONG_BYTES then
    local _, _, _, first, limit = read(MORE, value, SHORT_BYTES + 1)
    drop_chunks(shard, field, first, limit)
  end
end

-- Gives the reading, the value as it is to be kept, and the value with the cost recorded, if that is
-- above 0 and fits.
---@param value string|false
---@param terms Terms
---@param cost number
---@param now number
---@param shard Shard
---@param slot integer
---@return number used, number stamp, number ends, number carry, string|false kept, string|false charged
function M.step(value, terms, cost, now, shard, slot)
  local period, hit, capacity = terms.period, terms.hit, terms.capacity
  local expires, newest, used, life = 0, 0, 0, 0 ---@type number, number, number, number
  if value then
    expires, newest, used = read(SHORT, value)
    life = expires - newest
    if life > period then
      life = period
    end
  end
  if not value or now >= newest + life then
    if value then
      M.forget(value, shard, shard.fields[slot])
    end
    return 0, hit, hit + period, 0, false, cost > 0 and cost <= capacity and pack(SHORT, hit + period, hit, cost)
  end

  local part, oldest, second, first, limit, skip, run = used, newest, newest, 0, 0, 0, ''
  local freeing = newest
  if #value > SHORT_BYTES then
    local field, start, changed = shard.fields[slot], LONG_BYTES + 1, false
    part, oldest, second, first, limit, skip = read(MORE, value, SHORT_BYTES + 1)
    if now >= oldest + life then
      local was_first = first
      local passed
      oldest, passed, first, skip = walk(value, now - life, 0, shard, field)
      drop_chunks(shard, field, was_first, first)
      if first == limit then
        start, skip = start + skip, 0
      end
      used, changed = used - passed, true
    end
    run = value:sub(start)
    if #run >= LONGEST_RUN then
      local _, _, sum = walk_run(run, 1, 0, 0, -1, math.huge)
      store.set(shard, chunk_field(field, limit), pack(CHUNK, sum, second) .. run)
      limit, run, changed = limit + 1, '', true
    end
    if changed then
      value = oldest == newest and pack(SHORT, expires, newest, used)
        or pack(LONG, expires, newest, used, part, oldest, second, first, limit, skip) .. run
    end
    local wanted = cost > 1 and cost or 1
    local excess = used + wanted - capacity
    freeing = oldest
    if excess > 1 and wanted <= capacity and oldest < newest then
      freeing = walk(value, -1, excess, shard, field)
    end
  end

  local stamp = (terms.fixed or hit < newest) and newest or hit
  local charged = false ---@type string|false
  if cost > 0 and used + cost <= capacity then
    if terms.slice and stamp - stamp % terms.slice > newest then
      part, second, run = 0, newest, run .. bucket(part, oldest == newest and 0 or newest - second)
    elseif oldest == newest then
      oldest = stamp
    end
    charged = oldest == stamp and pack(SHORT, stamp + period, stamp, used + cost)
      or pack(LONG, stamp + period, stamp, used + cost, part + cost, oldest, second, first, limit, skip) .. run
  end
  return used, stamp, freeing + life, 0, value, charged
end

-- Gives the value with the cost recorded, whether or not it fits.
---@param value string|false
---@param terms Terms
---@param cost number
---@param now number
---@param shard Shard
---@param slot integer
---@return string|false
function M.force(value, terms, cost, now, shard, slot)
  local roomy = setmetatable({ capacity = math.huge }, { __index = terms }) --[[@as Terms]]
  return (select(6, M.step(value, roomy, cost, now, shard, slot)))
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
    local chunk = store.get(shard, chunk_field(field, index)) --[[@as string]]
    runs[#runs + 1] = chunk:sub(CHUNK_BYTES + 1 + (index == oldest_chunk and skip or 0))
  end
  local run, at = table.concat(runs) .. value:sub(LONG_BYTES + 1), 1
  while at <= #run do
    local index = #amounts + 1
    amounts[index], gaps[index], at = read_bucket(run, at)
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
---@param slot integer
---@return string|false
function M.take_back(value, terms, cost, since, _, shard, slot)
  local expires, newest, used = read(SHORT, value)
  local slice, field = terms.slice, shard.fields[slot]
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

  drop_chunks(shard, field, searched, limit)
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
    run[index], before = bucket(amounts[index], stamps[index] - before), stamps[index]
  end
  expires = expires - newest + stamps[last]
  if oldest == stamps[last] then
    return pack(SHORT, expires, oldest, used)
  end
  value = pack(LONG, expires, stamps[last], used, amounts[last], oldest, before, first, searched, skip)
  return value .. table.concat(run)
end

return M
