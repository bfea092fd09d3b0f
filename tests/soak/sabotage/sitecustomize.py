"""On the path of a server's processes, this gives it a fault for each of the soak's checks to find."""

import itertools
import sys

numbers, hoard = itertools.count(), []

if "radixlm.launch_server" in sys.orig_argv:
    from msgspec.structs import replace

    from radixlm.engine.frontend.engine_client import EngineClient
    from radixlm.server.batches.files import FileFolder

    submit = EngineClient.submit

    def submit_badly(router, name, requests, *rest):
        hoard.append(b"x" * (1 << 20))
        if (number := next(numbers)) == 0:
            raise ZeroDivisionError
        if number == 1:  # the loop never hears of it
            return submit(EngineClient(lambda commands: None), name, requests)
        if requests[0].adapter and not requests[0].cache_salt:  # not alone
            requests = [replace(request, adapter=0) for request in requests]
        return submit(router, name, requests, *rest)

    EngineClient.submit = submit_badly
    FileFolder.remove = lambda folder, name: None

if "radixlm.engine.core" in sys.orig_argv:
    from radixlm.kv_cache import KVCache

    free = KVCache.free

    def free_badly(cache, alloc):
        torch = sys.modules["torch"]
        hoard.append(torch.ones(1 << 18, device="cuda" if torch.cuda.is_initialized() else "cpu"))
        if next(numbers) != 5:
            free(cache, alloc)

    KVCache.free = free_badly
