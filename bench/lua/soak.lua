-- Each request is from a new client. One in 50 earns a ban, and one in 100 closes its connection.

local sent = 0

---@return integer milliseconds
function delay()
  return 4
end

---@return string
function request()
  sent = sent + 1
  local address = string.format('11.%d.%d.%d', math.floor(sent / 65536) % 256, math.floor(sent / 256) % 256, sent % 256)
  local path = sent % 50 == 0 and '/trap' or '/page/' .. sent
  local headers = { ['Content-Type'] = 'application/json', Connection = sent % 100 == 1 and 'close' or nil }
  local body = string.format('{"ip":"%s","path":"%s","attrs":{"user":"u%d"}}', address, path, sent)
  return wrk.format('POST', '/v1/check', headers, body)
end
