-- Applies a batch of decisions, each all or nothing. `call.rs` writes its arguments and reads
-- its reply: the time, and then a reading for each charge, unless the call came too late. If it changes
-- anything, it keeps the reply as a receipt, for `resolve.lua`.

local pack, read = struct.pack, struct.unpack

local FIXED, CALENDAR, TOKENS = 1, 2, 3
local CHARGE, LOOK, TRY, FORCE, CLAIM, TAKE_BACK, BACKDATE = 0, 1, 2, 3, 4, 5, 7
local MAX_COUNT = 1e12
-- What follows the terms in a call of one charge: its shard, the call's fence, its field and itself.
local ONE_CHARGE, ONE_CHARGE_BYTES = '<I4Hc14c14BBHHHd', 50

---@alias Step fun(...: any): (number, number, number, number, string|false, string|false)

---@class Terms
---@field step Step that of `tally.lua` or `tokens.lua`
---@field capacity number
---@field count number
---@field period number
---@field life number how long a value lasts from its stamp
---@field hit number the stamp of a hit now
---@field slice number|false
---@field fixed boolean
---@field is_time_read boolean whether the time is from Redis's clock, so that no hit can be later

local call = ARGV[1]
local given, estimate, earliest, deadline, shard_count, terms_count, ignores_jump, at = read('<ddddHHH', call)
local now, is_time_read = require('clock')(given, estimate)
local head = pack('<Bd', is_time_read and 1 or 0, now)
if now < earliest or now >= deadline then
  return head
end

local all_terms = {} ---@type Terms[]
for index = 1, terms_count do
  local shape, capacity, count, period, a, b, c
  shape, capacity, count, period, a, b, c, at = read('<Bdddddd', call, at)
  local hit = now
  if shape == CALENDAR then
    hit, period = now < b and a or b, now < b and b - a or c - b
  end
  all_terms[index] = {
    step = shape == TOKENS and require('tokens').step or require('tally'),
    capacity = capacity, count = count, period = period, life = shape == TOKENS and a or period,
    hit = hit, slice = shape < FIXED and a, fixed = shape == FIXED, is_time_read = is_time_read,
  }
end

if #call == at - 1 + ONE_CHARGE_BYTES then
  local slack, _, fence, field, _, op, _, _, _, cost = read(ONE_CHARGE, call, at)
  local reply = op == CHARGE and require('one_charge')(fence, field, all_terms[1], cost, now, slack, head)
  if reply then
    return reply
  end
end

-- Gives the module that has `force`, `backdate` and `take_back` for a counter with these terms.
---@param terms Terms
---@return table
local function corrections(terms)
  return terms.step == require('tally') and require('tally_corrections') or require('tokens')
end

local store = require('shard')
local reply, replies = { head }, 1
local shards, slacks = {}, {} ---@type Shard[], number[]
for index = 1, #KEYS do
  local count
  slacks[index], count, at = read('<I4H', call, at)
  local fields = { read(string.rep('c14', count), call, at) }
  at = fields[count + 1]
  shards[index] = store.open(KEYS[index], fields)
end

local fence, is_fenced = shards[1].fields[1], shards[1].stored[1]
if is_fenced then
  return head
end

-- The charges of the decision under way that fit: for each, its values, slot and new value.
local fitting, fitted, all_fit = {}, 0, true
while at <= #call do
  local more, op, shard_index, slot, terms_index, cost
  more, op, shard_index, slot, terms_index, cost, at = read('<BBHHHd', call, at)
  local shard, terms = shards[shard_index], all_terms[terms_index] ---@type Shard, Terms
  local values, wanted = shard.values, op < FORCE and cost or 0
  local field = shard.fields[slot] --[[@as string]]
  local used, stamp, ends, carry, kept, charged = terms.step(values[slot], terms, wanted, now, shard, field)
  replies = replies + 1
  reply[replies] = pack('<dddd', used, stamp, ends, carry)
  values[slot] = kept
  local expires = stamp + terms.life
  if op == FORCE and cost > 0 and used < MAX_COUNT then
    local forced = math.min(cost, MAX_COUNT - used)
    charged = corrections(terms).force(kept, terms, forced, now, shard, field) --[[@as string]]
    expires = read('<I6', charged)
  end
  if charged then
    if op ~= LOOK then
      if expires > shard.needed then
        shard.needed = expires
      end
      fitting[fitted + 1], fitting[fitted + 2], fitting[fitted + 3], fitted = values, slot, charged, fitted + 3
    end
  elseif op < TRY then
    all_fit = all_fit and cost == 0
  elseif op > FORCE then
    local since
    since, at = read('<d', call, at)
    if op == CLAIM then
      all_fit = used > 0 and stamp == since
    end
    -- Nothing that follows these can fail to fit, so they have effect at once.
    if op == BACKDATE then
      if all_fit and cost > 0 and used < MAX_COUNT then
        local added = math.min(cost, MAX_COUNT - used)
        local value = corrections(terms).backdate(kept, terms, added, math.min(since, now), now, shard, field)
        values[slot], shard.needed = value, math.max(shard.needed, value and read('<I6', value) or 0)
      end
    elseif all_fit and kept and op ~= TAKE_BACK then
      require('buckets').forget(kept, shard, field)
      values[slot] = false
    elseif all_fit and used > 0 then
      values[slot] = corrections(terms).take_back(kept, terms, cost, since, now, shard, field)
    end
  end
  if more == 0 then
    for index = 1, all_fit and fitted or 0, 3 do
      fitting[index][fitting[index + 1]] = fitting[index + 2]
    end
    fitted, all_fit = 0, true
  end
end

-- Redis expires a hash by its own clock. If that is behind, the hash must still last until the time that it records.
local shown = ignores_jump == 1 and require('clock')(0, estimate) or now
local expiry_from = shown < now and shown or now
-- The receipt goes to the changed hash that lasts longest, and so outlives all that the call has changed.
local receipt_key, latest = nil, 0 ---@type string?, number
for index = 1, #shards do
  local lasts_until = store.commit(shards[index], expiry_from, shard_count, slacks[index])
  if lasts_until > latest then
    receipt_key, latest = KEYS[index], lasts_until
  end
end
local packed = table.concat(reply)
if receipt_key then
  local layout = require('layout')
  redis.call('HSET', receipt_key, ARGV[2], pack(layout.EXPIRY, now + layout.RECEIPT_LIFE) .. fence .. packed)
end
return packed
