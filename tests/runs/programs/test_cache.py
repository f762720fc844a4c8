import json
import subprocess
import sys

SCRIPT = """
import json, sys, jax, jax.numpy as jnp, numpy as np, lemjax as lj

names, settings = [], dict(jax.config.values)
jax.monitoring.register_event_duration_secs_listener(
    lambda event, duration, fun_name="", **_: names.append(fun_name)
)
shift, space = float(sys.argv[1]), lj.Real(-5, 5, 2)

def compute_loss(x, xp=jnp):
    return xp.linalg.cholesky(xp.diag((x - shift) ** 2 + 1)).sum()

objectives = compute_loss, lj.external(lambda x: compute_loss(x, np))
results = [lj.minimize(f, space, algorithm=lj.GA(10), budget=300) for f in objectives]
assert settings == jax.config.values
traces = {name for name in names if name in ("run_rounds", "run_segment")}
print(json.dumps([[result.x.tolist() for result in results], sorted(traces)]))
"""


def run_script(shift):
    """Returns the traced and the external run's answers, and the functions that were traced."""
    command = [sys.executable, "-c", SCRIPT, str(shift)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def test_a_later_process_traces_only_what_has_changed(cache_directory):
    answers, traces = run_script(2)
    assert traces == ["run_rounds", "run_segment"]
    assert run_script(2) == [answers, []]
    shifted_answers, traces = run_script(-2)
    assert traces == ["run_rounds"] and max(map(max, shifted_answers)) < 0 < min(map(min, answers))
    for path in cache_directory.iterdir():
        if path.stat().st_size > 1000 and b"lapack" not in path.read_bytes():
            path.write_bytes(b"damaged")
    assert run_script(2)[0] == answers
