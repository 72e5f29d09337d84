std = 'lua51'
read_globals = { 'redis', 'struct', 'KEYS', 'ARGV' }
exclude_files = { '**/*.d.lua' }
files['bench/lua'] = { read_globals = { 'wrk' }, globals = { 'init', 'request', 'delay', 'done' } }
