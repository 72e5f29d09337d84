-- A shortcut for a call of one charge that is to be recorded if it fits. Most of a small call's time
-- goes to making functions and tables, and this makes few.

-- Gives the call's reply. If more than the counter's own field and the receipt must be written, it
-- writes nothing and gives nothing, and the call takes the usual way.
---@param fence string
---@param field string
---@param terms Terms
---@param cost number
---@param now number
---@param slack number as for `commit` in `shard.lua`
---@param head string what the reply starts with
---@return string?
return function(fence, field, terms, cost, now, slack, head)
  local layout, shard = require('layout'), { key = KEYS[1] }
  local stored = redis.pcall('HMGET', shard.key, field, layout.META_FIELD, fence)
  if stored[3] or not stored[2] or stored[2]:byte() ~= layout.FORMAT then
    return nil
  end
  local _, _, backstop = struct.unpack(layout.META, stored[2])
  local used, stamp, ends, carry, kept, charged = terms.step(stored[1], terms, cost, now, shard, field)
  if shard.others then
    return nil
  end
  local reply = head .. struct.pack('<dddd', used, stamp, ends, carry)
  if charged then
    if stamp + terms.life > backstop - slack / 2 then
      return nil
    end
    local receipt = struct.pack(layout.EXPIRY, now + layout.RECEIPT_LIFE) .. fence .. reply
    redis.call('HSET', shard.key, field, charged, ARGV[2], receipt)
  elseif kept ~= stored[1] then
    return nil
  end
  return reply
end
