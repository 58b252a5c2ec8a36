from types import SimpleNamespace

from fxsplit_backend._torch.thread_patch import ThreadPatch


def test_a_wrapper_that_someone_adds_meanwhile_stays():
    """Dynamo wraps FX's tracer at the first `torch.compile`, which may come during a lowering."""
    owner = SimpleNamespace(function=abs)
    with ThreadPatch(lambda: [(owner, "function")]).using(lambda function, x: "handled"):
        ours = owner.function
        owner.function = lambda x: [ours(x)]
        assert owner.function(-1) == ["handled"]
    assert owner.function(-1) == [1]
