"""A bucket's name: that of its limit, and a digest of the tenant, who may be a person."""

import hashlib
from functools import lru_cache


@lru_cache(4096)
def bucket_of(limit_name: str, tenant: str | None) -> str:
    if tenant is None:
        return f"{limit_name}:"
    return f"{limit_name}:{hashlib.sha256(tenant.encode('utf-8', 'surrogatepass')).hexdigest()[:32]}"


def limit_name_of(bucket: str) -> str:
    return bucket.rpartition(":")[0]
