"""Runs PyTorch's suite on Gloo and on leancomm. Fails if leancomm does worse, except as listed.

With --short it runs a part of the suite on leancomm alone.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).parent
SHORT = "all_reduce_sum or all_gather_coalesced_simple or broadcast_object or any_source or \
scatter_group or isend or DistributedDataParallelCPU or ddp_uneven_inputs"


def run(backend, *selection, as_gloo=False):
    """Each test's outcome, by its name."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        settings = {"BACKEND": backend, "AS_GLOO": str(int(as_gloo)), "WORLD_SIZE": "3"}
        flags = ["-q", "-pno:cacheprovider", "-Wignore", "--tb=short", f"--junitxml={report}"]
        subprocess.run(
            [sys.executable, "-m", "pytest", *flags, *selection],
            env=os.environ | settings | {"TEMP_DIR": folder, "OMP_NUM_THREADS": "1"},
            cwd=HERE,
        )
        cases = ElementTree.parse(report).iter("testcase")

    def outcome(case):
        tags = {child.tag for child in case}
        return (
            "failed"
            if tags & {"failure", "error"}
            else "skipped"
            if "skipped" in tags
            else "passed"
        )

    return {case.get("name"): outcome(case) for case in cases}


def having(outcomes, wanted):
    return {name for name, outcome in outcomes.items() if outcome == wanted}


def main():
    if sys.argv[1:] == ["--short"]:
        ours = run("leancomm", "pytorch_suite.py", "-k", SHORT)
        sys.exit(len(having(ours, "passed")) < 10 or bool(having(ours, "failed")))

    gloo, ours = run("gloo", "pytorch_suite.py"), run("leancomm", "pytorch_suite.py")
    by_name = sorted(having(gloo, "passed") & having(ours, "skipped"))
    renamed = run(
        "gloo", *(f"pytorch_suite.py::TestSuite::{name}" for name in by_name), as_gloo=True
    )
    for title, outcomes in [("Gloo", gloo), ("leancomm", ours), ("leancomm as gloo", renamed)]:
        print(f"{title}: {dict(Counter(outcomes.values()))}")

    lines = (HERE / "suite_exceptions.txt").read_text().splitlines()
    listed = {line for line in lines if line.startswith("test_")}
    worse = having(gloo, "passed") - having(ours | renamed, "passed")
    print(f"of {len(having(gloo, 'passed'))} that pass on Gloo, {len(worse)} do not on leancomm")
    for name in sorted(worse ^ listed):
        print(f"{name} {'fails' if name in worse else 'is listed as an exception, but is none'}")
    sys.exit(worse != listed or not having(gloo, "passed"))


if __name__ == "__main__":
    main()
