-- Tells whether a counter was written before the clock was set back, and would refuse for too long:
-- the twin of `Counter::is_dated_ahead` in Rust.

---@param value string a tally or a token bucket; both start with their expiry and their stamp
---@param now number
---@return boolean
return function(value, now)
  local expires, stamp = struct.unpack('<I6I6', value)
  return stamp - now > math.max(1000, (expires - stamp) / 20)
end
