-- Requests from 50,000 clients, made beforehand. The argument says what kind they are.

local requests, sent = {}, 0 ---@type string[], integer

local BROWSER = {
  ['User-Agent'] = 'Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0 Safari/537.36',
  ['Accept'] = 'text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8',
  ['Accept-Encoding'] = 'gzip, deflate, br, zstd',
  ['Accept-Language'] = 'en-GB,en;q=0.9',
  ['Connection'] = 'keep-alive',
  ['Cookie'] = 'session=' .. string.rep('s', 200) .. '; theme=dark; analytics=' .. string.rep('a', 400),
  ['Referer'] = 'https://shop.example/catalogue',
  ['Sec-Ch-Ua'] = '"Chromium";v="140", "Not=A?Brand";v="24"',
  ['Sec-Ch-Ua-Mobile'] = '?0',
  ['Sec-Ch-Ua-Platform'] = '"Linux"',
  ['Sec-Fetch-Dest'] = 'document',
  ['Sec-Fetch-Mode'] = 'navigate',
  ['Sec-Fetch-Site'] = 'same-origin',
  ['Upgrade-Insecure-Requests'] = '1',
}

---@type table<string, { method: string?, path: string?, headers: table<string, string>?, body: string? }>
local KINDS = {
  auth = { path = '/forward-auth', headers = { ['X-Forwarded-Uri'] = '/' } },
  browser = { path = '/catalogue/shoes?page=2', headers = BROWSER },
  close = { headers = { ['Connection'] = 'close' } },
  post = { method = 'POST', headers = { ['Content-Type'] = 'application/json' }, body = string.rep('x', 2000) },
  ['64kB'] = { path = '/64kB' },
  ['4MB'] = { path = '/4MB' },
}

---@param name string
---@param address string
---@return string
local function request_from(name, address)
  if name == 'check' then
    return wrk.format('POST', '/v1/check', { ['Content-Type'] = 'application/json' }, '{"ip":"' .. address .. '"}')
  end
  local kind = KINDS[name] or {}
  local headers = { ['X-Forwarded-For'] = address }
  for header, value in pairs(kind.headers or {}) do
    headers[header] = value
  end
  return wrk.format(kind.method or 'GET', kind.path or '/', headers, kind.body)
end

---@param arguments string[]
function init(arguments)
  local name = arguments[1] or 'get'
  -- A flood comes from few clients, so that nearly all of it is refused.
  for index = 1, name == 'flood' and 100 or 50000 do
    requests[index] = request_from(name, string.format('198.18.%d.%d', math.floor(index / 256), index % 256))
  end
end

---@return string
function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

---@param summary { requests: number, duration: number, errors: table<string, number> }
---@param latency { percentile: fun(self: any, percent: number): number }
function done(summary, latency)
  local errors = summary.errors.connect + summary.errors.read + summary.errors.write + summary.errors.timeout
  local refused = summary.errors.status
  print('result', summary.requests, summary.duration, errors, refused, latency:percentile(50), latency:percentile(99))
end
