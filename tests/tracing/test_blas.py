from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from jaxdag.tracing import blas


def get_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_the_last_of_two_overlapping_programs_restores_the_users_threads():
    blas.ONE_THREAD.find_libraries()
    limit = blas._ThreadLimit()
    with threadpool_limits(2, "blas"):
        first, second = limit.enforce_limit(), limit.enforce_limit()
        first.__enter__()
        limit.find_libraries()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == {2}


def test_programs_may_begin_and_end_on_different_threads():
    blas.ONE_THREAD.find_libraries()
    original, context = get_thread_counts(), blas.ONE_THREAD.enforce_limit()
    with ThreadPoolExecutor(1) as first_pool, ThreadPoolExecutor(1) as second_pool:
        first_pool.submit(context.__enter__).result()
        assert get_thread_counts() == {1}
        second_pool.submit(context.__exit__, None, None, None).result()
        assert get_thread_counts() == original
        with threadpool_limits(3, "blas"):  # The user's own limits still work.
            assert get_thread_counts() == {3}
