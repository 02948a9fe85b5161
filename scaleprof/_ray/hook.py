"""The function that Ray calls in each new worker."""

from collections.abc import Callable

from scaleprof._ray.mailbox import NAMESPACE, TROUBLE


def setup_hook(settings_json: str, job: str, users_hook: object) -> Callable[[], None]:
    """Ray ends a worker whose hook fails. So it is a closure, which travels by value and works
    where scaleprof is not installed, and it lets only the errors of the user's own hook out.
    """

    def start_scaleprof() -> None:
        import contextlib
        import importlib

        try:
            from scaleprof._ray.worker import join_collector

            join_collector(job, settings_json)
        except Exception as error:
            with contextlib.suppress(Exception):
                import ray
                from ray.experimental.internal_kv import _internal_kv_put

                key = f"{job}/{TROUBLE}{ray.get_runtime_context().get_node_id()}"
                _internal_kv_put(key, str(error) or repr(error), namespace=NAMESPACE)

        if isinstance(users_hook, str):
            module, _, name = users_hook.rpartition(".")
            getattr(importlib.import_module(module), name)()
        elif callable(users_hook):
            users_hook()

    return start_scaleprof
