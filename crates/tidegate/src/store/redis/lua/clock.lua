-- Gives the time that a call goes by.

---@param given number the caller's time, or 0 for Redis's own
---@param estimate number Redis's time as the caller knows it, for a server that forbids TIME in scripts
---@return number milliseconds, boolean is_read whether the time was read from Redis's clock
return function(given, estimate)
  if given > 0 then
    return given, false
  end
  local time = redis.pcall('TIME')
  if time.err then
    return estimate, false
  end
  return time[1] * 1000 + math.floor(time[2] / 1000), true
end
