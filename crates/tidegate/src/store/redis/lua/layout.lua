-- How counters are packed in their hashes. All of this is stored format.

return {
  FORMAT = 1,
  -- The field with the format, the fleet's number of shards, and when the hash itself expires.
  META_FIELD = 'meta', META = '<BHI6',
  -- A tally is its expiry, the newest bucket's stamp and the total.
  SHORT = '<I6I6I5', SHORT_BYTES = 17,
  -- With several buckets it goes on with the newest's amount, the stamps of the oldest and the
  -- second newest, and which chunks are in use. A run of older buckets follows: see `buckets.lua`.
  MORE = '<I5I6I6I4I4I2', LONG = '<I6I6I5I5I6I6I4I4I2', LONG_BYTES = 44,
  -- A receipt is its expiry, the field of its call's fence, and the call's reply. A fence is an
  -- empty tally. Both last an hour, or as long as their hash.
  EXPIRY = '<I6', EXPIRY_BYTES = 6, RECEIPT_LIFE = 3600000,
}
