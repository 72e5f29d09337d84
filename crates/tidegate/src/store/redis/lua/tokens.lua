-- The atomic step of the token bucket: the twin of `Counter` in Rust.
--
-- A value is its expiry, when tokens were last counted, how many are used, and the part of one
-- that has come back, in units of one token over the period.

local pack, read, fmod = struct.pack, struct.unpack, math.fmod

local LAYOUT = '<I6I6I5I5'
local EXACT = 2 ^ 53
local DIGIT = 2 ^ 13
local MAX_FILL = 3660 * 86400000

local M = {}

-- Divides `elapsed * count + carry` by `period`, where the product may be too large for a double.
---@param elapsed number below 2^39
---@param count number below 2^52
---@param carry number below the period
---@param period number below 2^35
---@return number quotient, number remainder
local function refill(elapsed, count, carry, period)
  local credit = elapsed * count + carry
  if credit < EXACT then
    local remainder = fmod(credit, period)
    return (credit - remainder) / period, remainder
  end
  local quotient, remainder = 0, 0 ---@type number, number
  for place = 3, 0, -1 do
    local digit = fmod(math.floor(count / DIGIT ^ place), DIGIT)
    credit = remainder * DIGIT + elapsed * digit + (place == 0 and carry or 0)
    remainder = fmod(credit, period)
    quotient = quotient * DIGIT + (credit - remainder) / period
  end
  return quotient, remainder
end

---@param value string|false
---@param terms Terms
---@param cost number
---@param now number
---@return number used, number stamp, number ends, number carry, string|false kept, string|false charged
function M.step(value, terms, cost, now)
  local used, stamp, ends, carry = 0, now, now, 0 ---@type number, number, number, number
  if value then
    local expires, counted, was_used, part = read(LAYOUT, value)
    if now >= expires or counted > now and terms.is_time_read and require('dated_ahead')(value, now) then
      value = false
    else
      local period = terms.period
      stamp = now > counted and now or counted
      local tokens, remainder = refill(stamp - counted, terms.count, part < period and part or period - 1, period)
      ends = stamp
      if tokens < was_used then
        used, ends, carry = was_used - tokens, expires, remainder
      end
    end
  end
  local fits = cost > 0 and used + cost <= terms.capacity
  return used, stamp, ends, carry, value, fits and pack(LAYOUT, stamp + terms.life, stamp, used + cost, carry)
end

-- Records a cost whether or not it fits. A debt beyond the burst takes longer to pay off.
---@param value string|false
---@param terms Terms
---@param cost number
---@param now number
---@return string
function M.force(value, terms, cost, now)
  local used, stamp, _, carry = M.step(value, terms, 0, now)
  local life = terms.life
  if used + cost > terms.capacity then
    life = math.min(life * math.ceil((used + cost) / math.max(terms.capacity, 1)), MAX_FILL)
  end
  return pack(LAYOUT, stamp + life, stamp, used + cost, carry)
end

-- Gives what is left of a cost that was recorded at `since`, once tokens have come back until `stamp`.
---@param terms Terms
---@param cost number
---@param since number
---@param stamp number
---@return number
local function still_owed(terms, cost, since, stamp)
  local back = refill(math.min(math.max(stamp - since, 0), terms.life), terms.count, 0, terms.period)
  return math.max(cost - back, 0)
end

-- Records a cost as of `since`, less what has come back since then. It makes no debt.
---@param value string|false
---@param terms Terms
---@param cost number
---@param since number
---@param now number
---@return string|false
function M.backdate(value, terms, cost, since, now)
  local used, stamp = M.step(value, terms, 0, now)
  local owed = math.min(still_owed(terms, cost, since, stamp), terms.capacity - used)
  return owed > 0 and M.force(value, terms, owed, now) or value
end

-- Takes back a cost that was recorded at `since`, less what has come back since then.
---@param value string
---@param terms Terms
---@param cost number
---@param since number
---@param now number
---@return string|false
function M.take_back(value, terms, cost, since, now)
  local used, stamp, expires, carry = M.step(value, terms, 0, now)
  used = used - still_owed(terms, cost, since, stamp)
  return used > 0 and pack(LAYOUT, expires, stamp, used, carry)
end

return M
