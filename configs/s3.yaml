# A bucket below this machine's memory, shared with every machine that has these settings. See docs/guides/s3.md.
# Credentials are found as AWS's own tools find them. With `backend: s3`, engines use the bucket directly.
backend: local
local:
  tiers: [s3]
s3:
  bucket: s3://my-bucket/kv       # it must exist; the prefix is optional
  region: us-east-1
  # endpoint: http://minio:9000   # for a server other than Amazon's
  capacity: 1TiB                  # for all machines together
