"""`tiletune up`, as a user runs it: the starter suite is tuned, served, and launched by another program."""

import json
import os
import sys
from pathlib import Path

import psutil

from benchmarks.harness import run_json
from tests.conftest import HAS_GPU
from tests.support.processes import TOYS, eventually, has_ended, service
from tests.support.records import BUILT_IN


def test_up_tunes_the_starter_suite_and_a_program_launches_the_served_configs(tmp_path):
    with service("up", *TOYS) as http:
        eventually(lambda: {job["kernel"] for job in http.get("/v1/jobs").json()["items"]} >= {"swiglu"})
        device = {"name": http.get("/v1/workers").json()["items"][0]["device"]}
        assert (device["name"] != "interpreter") == HAS_GPU
        assert "recorded elsewhere" in http.get("/").text
        hopeless = {"kernel": "hopeless", "device": device["name"], "shapes": [{"n": 64}]}
        failing = http.post("/v1/jobs", json=hopeless).json()["id"]

        def all_jobs_once_ended():
            jobs = http.get("/v1/jobs").json()["items"]
            return all(job["state"] not in ("queued", "running") for job in jobs) and jobs

        tuned = []
        for job in eventually(all_jobs_once_ended, seconds=400):
            if job["id"] == failing:
                assert job["state"] == "failed"
                assert "wrong: result holds" in job["error"]
                continue
            assert (job["state"], job["progress"]["shapes_done"]) == ("done", 1)
            (shape,) = job["shapes"]
            answer = http.get("/v1/best", params={"kernel": job["kernel"], "device": device["name"], **shape}).json()
            assert answer["time_us"] <= answer["default_time_us"]
            tuned.append(answer)
        assert {answer["kernel"] for answer in tuned} == BUILT_IN

        (tmp_path / "tuned.json").write_text(json.dumps({"results": tuned}))
        elsewhere = {**os.environ, "TILETUNE_URL": http.url, "TILETUNE_CACHE": str(tmp_path / "other")}
        elsewhere["PYTHONPATH"] = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(Path(__file__).parents[2])])
        used, _ = run_json([sys.executable, "-m", "benchmarks.served_program", tmp_path / "tuned.json"], elsewhere)
        assert [row["match"] for row in used] == ["exact"] * len(tuned)
        family = psutil.Process(http.process.pid).children(recursive=True)

    assert http.process.returncode == 0
    eventually(lambda: has_ended(family), 30)
