-- The atomic step of the window algorithms: the twin of `Counter` in Rust. It loads `buckets.lua`
-- only when it changes or searches the older buckets.

local layout = require('layout')
local pack, read = struct.pack, struct.unpack

local SHORT, SHORT_BYTES = layout.SHORT, layout.SHORT_BYTES

-- Gives the reading, the value as it is to be kept, and the value with the cost recorded, if that is
-- above 0 and fits.
---@param value string|false
---@param terms Terms
---@param cost number
---@param now number
---@param shard Shard
---@param field string
---@return number used, number stamp, number ends, number carry, string|false kept, string|false charged
return function(value, terms, cost, now, shard, field)
  local period, hit, capacity = terms.period, terms.hit, terms.capacity
  local expires, newest, used, life = 0, 0, 0, 0 ---@type number, number, number, number
  if value then
    expires, newest, used = read(SHORT, value)
    life = expires - newest
    if life > period then
      life = period
    end
  end
  if not value or now >= newest + life
    or newest > now and terms.is_time_read and require('dated_ahead')(value, now) then
    if value and #value > SHORT_BYTES then
      require('buckets').forget(value, shard, field)
    end
    return 0, hit, hit + period, 0, false, cost > 0 and cost <= capacity and pack(SHORT, hit + period, hit, cost)
  end

  local part, oldest, second, first, limit, skip, run = used, newest, newest, 0, 0, 0, ''
  local freeing = newest
  if #value > SHORT_BYTES then
    local LONGEST_RUN = 512
    local start, changed = layout.LONG_BYTES + 1, false
    part, oldest, second, first, limit, skip = read(layout.MORE, value, SHORT_BYTES + 1)
    if now >= oldest + life then
      local buckets, was_first = require('buckets'), first
      local passed
      oldest, passed, first, skip = buckets.walk(value, now - life, 0, shard, field)
      buckets.drop_chunks(shard, field, was_first, first)
      if first == limit then
        start, skip = start + skip, 0
      end
      used, changed = used - passed, true
    end
    run = value:sub(start)
    if #run >= LONGEST_RUN then
      require('buckets').add_chunk(run, second, shard, field, limit)
      limit, run, changed = limit + 1, '', true
    end
    if changed then
      value = oldest == newest and pack(SHORT, expires, newest, used)
        or pack(layout.LONG, expires, newest, used, part, oldest, second, first, limit, skip) .. run
    end
    local wanted = cost > 1 and cost or 1
    local excess = used + wanted - capacity
    freeing = oldest
    if excess > 1 and wanted <= capacity and oldest < newest then
      freeing = require('buckets').walk(value, -1, excess, shard, field)
    end
  end

  local stamp = (terms.fixed or hit < newest) and newest or hit
  local charged = false ---@type string|false
  if cost > 0 and used + cost <= capacity then
    if terms.slice and stamp - stamp % terms.slice > newest then
      run = run .. require('buckets').pack(part, oldest == newest and 0 or newest - second)
      part, second = 0, newest
    elseif oldest == newest then
      oldest = stamp
    end
    charged = oldest == stamp and pack(SHORT, stamp + period, stamp, used + cost)
      or pack(layout.LONG, stamp + period, stamp, used + cost, part + cost, oldest, second, first, limit, skip) .. run
  end
  return used, stamp, freeing + life, 0, value, charged
end
