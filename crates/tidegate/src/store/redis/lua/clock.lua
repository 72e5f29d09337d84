-- Gives the time that a call goes by.

---@param given number the caller's time, or 0 for Redis's own
---@return number milliseconds
return function(given)
  if given > 0 then
    return given
  end
  local time = redis.call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end
