import asyncio
import threading

from fastapi import HTTPException

from ppl_bandits.server.batching import MAX_QUEUED, Batcher


def outcomes(work, items):
    async def submitted():
        batcher = Batcher(work)
        return await asyncio.gather(*map(batcher.submit, items), return_exceptions=True)

    return asyncio.run(submitted())


def test_requests_share_batches_and_those_past_the_limit_are_refused():
    sizes = []

    def work(items):
        assert threading.current_thread() is not threading.main_thread()
        sizes.append(len(items))
        return [ValueError() if item == 3 else -item for item in items]

    *served, refused = outcomes(work, range(MAX_QUEUED + 1))
    assert isinstance(refused, HTTPException) and refused.status_code == 503
    assert isinstance(served.pop(3), ValueError) and set(sizes) == {64}
    assert served == [-item for item in range(MAX_QUEUED) if item != 3]


def test_a_batch_that_fails_does_not_stop_the_next():
    found = outcomes(lambda items: [1 / item for item in items], range(65))
    assert {type(x) for x in found[:64]} == {ZeroDivisionError} and found[64] == 1 / 64
