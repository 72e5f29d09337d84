-- One hash of counters during a script call. Writes wait for `commit`, since a script that fails
-- half way is not rolled back.

local layout = require('layout')
local call, pack, read = redis.call, struct.pack, struct.unpack

-- Lua can pass only so many arguments at once.
local MOST_ARGUMENTS = 4000

---@class Shard
---@field key string
---@field fields string[] those that were read at the start
---@field stored (string|false)[] what they held
---@field values (string|false)[] what they are to hold
---@field others? table<string, string|false> what further fields are to hold
---@field shards integer the recorded number of shards, or 0 if the hash is new
---@field backstop number when the hash expires
---@field needed number when the last value that was written expires

local M = {}

---@param key string
---@param found string|number
---@param known string|number
---@return table
function M.unknown_format(key, found, known)
  return redis.error_reply(
    'FORMAT ' .. key .. ' has format ' .. found .. ', and this Tidegate knows only ' .. known .. ': upgrade it')
end

---@param key string
---@param fields string[] its last item is overwritten
---@return Shard
function M.open(key, fields)
  local last = #fields
  fields[last] = layout.META_FIELD
  local stored = redis.pcall('HMGET', key, unpack(fields))
  if stored.err then
    error(stored.err:find('^WRONGTYPE') and redis.error_reply('NOTHASH ' .. key) or stored)
  end
  local shards, backstop = 0, 0
  if stored[last] then
    local format = stored[last]:byte()
    if format ~= layout.FORMAT then
      error(M.unknown_format(key, format, layout.FORMAT))
    end
    shards, backstop = select(2, read(layout.META, stored[last]))
  end
  return {
    key = key, fields = fields, stored = stored, values = { unpack(stored) },
    shards = shards, backstop = backstop, needed = 0,
  }
end

---@param command string
---@param key string
---@param arguments string[]
---@param count integer
local function send(command, key, arguments, count)
  for first = 1, count, MOST_ARGUMENTS do
    call(command, key, unpack(arguments, first, math.min(count, first + MOST_ARGUMENTS - 1)))
  end
end

local sets, deletes = {}, {}

---@param shard Shard
---@param now number
---@param shards integer the number of shards to record in a new hash
---@param slack number how long the hash outlives its values; it differs by shard, so they never all go at once
---@return number when the hash expires, or 0 if nothing in it has changed
function M.commit(shard, now, shards, slack)
  local fields, stored, values = shard.fields, shard.stored, shard.values
  local set, deleted = 0, 0
  -- `one_charge.lua` makes the same test, to leave a renewal to this function.
  local renew = shard.needed > shard.backstop - slack / 2 and shard.needed > 0
  if renew then
    shard.shards = shard.shards > 0 and shard.shards or shards
    values[#fields] = pack(layout.META, layout.FORMAT, shard.shards, shard.needed + slack)
  end
  for slot = 1, #fields do
    local value = values[slot]
    if value ~= stored[slot] then
      if value then
        sets[set + 1], sets[set + 2], set = fields[slot], value, set + 2
      else
        deletes[deleted + 1], deleted = fields[slot], deleted + 1
      end
    end
  end
  if shard.others then
    for field, value in pairs(shard.others) do
      if value then
        sets[set + 1], sets[set + 2], set = field, value, set + 2
      else
        deletes[deleted + 1], deleted = field, deleted + 1
      end
    end
  end
  send('HSET', shard.key, sets, set)
  if renew then
    call('PEXPIRE', shard.key, string.format('%.0f', shard.needed + slack - now))
  end
  send('HDEL', shard.key, deletes, deleted)
  return renew and shard.needed + slack or set + deleted > 0 and shard.backstop or 0
end

return M
