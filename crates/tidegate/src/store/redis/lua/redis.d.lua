---@meta
-- What Redis gives a script, for the type checker.

---@type string[]
KEYS = {}
---@type string[]
ARGV = {}

redis = {}

---@param command string
---@param ... any
---@return any
function redis.call(command, ...) end

---@param command string
---@param ... any
---@return any reply an error is a table with the field `err`
function redis.pcall(command, ...) end

---@param message string
---@return table
function redis.error_reply(message) end

struct = {}

---@param layout string
---@param ... string|number
---@return string
function struct.pack(layout, ...) end

---@param layout string
---@param bytes string
---@param at? integer
---@return any ...
function struct.unpack(layout, bytes, at) end
