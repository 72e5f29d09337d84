-- Requests from 50,000 clients, made beforehand. The argument `check` describes them to the API, and
-- `auth` to forward-auth.

local CLIENTS = 50000
local requests, sent = {}, 0 ---@type string[], integer

---@param arguments string[]
function init(arguments)
  for index = 1, CLIENTS do
    local address = string.format('198.18.%d.%d', math.floor(index / 256), index % 256)
    requests[index] = arguments[1] == 'check'
        and wrk.format('POST', '/v1/check', { ['Content-Type'] = 'application/json' }, '{"ip":"' .. address .. '"}')
      or arguments[1] == 'auth'
      and wrk.format('GET', '/forward-auth', { ['X-Forwarded-For'] = address, ['X-Forwarded-Uri'] = '/' })
      or wrk.format('GET', '/', { ['X-Forwarded-For'] = address })
  end
end

---@return string
function request()
  sent = sent + 1
  return requests[sent % CLIENTS + 1]
end

---@param summary { requests: number, duration: number, errors: table<string, number> }
---@param latency { percentile: fun(self: any, percent: number): number }
function done(summary, latency)
  local errors = 0 ---@type number
  for _, count in pairs(summary.errors) do
    errors = errors + count
  end
  print('result', summary.requests, summary.duration, errors, latency:percentile(50), latency:percentile(99))
end
