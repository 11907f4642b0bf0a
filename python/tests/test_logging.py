"""The library's log lines, in Python's `logging`."""

import os
import sys
import textwrap

from ranks import output_of

PRELUDE = """
import logging, os, sys, threading
import hccl

def set_up(level=logging.DEBUG, handler=None):
    handlers = [handler or logging.StreamHandler()]
    logging.basicConfig(level=level, format="%(name)s %(levelname)s %(message)s", handlers=handlers)

def join(name):
    return hccl.Communicator(hccl.root_info(), 0, 1, hccl.Config(name=name))
"""


def lines_of(script, level="1", **variables):
    """What a script says, without the ranks' titles and the details."""
    environment = {**os.environ, "ASCEND_GLOBAL_LOG_LEVEL": level, **variables}
    command = [sys.executable, "-Wignore", "-c", PRELUDE + textwrap.dedent(script)]
    lines = output_of(*command, env=environment).splitlines()
    return [line.replace("rank 0 of 1 in ", "").split(";")[0] for line in lines]


PRINTED = ["hccl: a: opened", "hccl: a: closed"]


def test_a_logger_gets_the_lines_that_the_variables_choose():
    script = "set_up(); join('100%s').close(); os._exit(0)"
    assert lines_of(script) == ["hccl INFO 100%s: opened", "hccl INFO 100%s: closed"]
    assert lines_of(script, level="3") == []


def test_lines_that_no_logger_takes_are_printed():
    assert lines_of("join('a').close()") == PRINTED
    assert lines_of("set_up(logging.WARNING); join('a').close()") == PRINTED
    assert lines_of("set_up(); join('a').close()", ASCEND_SLOG_PRINT_TO_STDOUT="1") == PRINTED
    script = """
        set_up()
        join("a").close()
        world = join("b")
        logging.disable()
        world.close()
    """
    assert lines_of(script)[-1] == "hccl: b: closed"


def test_a_stuck_handler_holds_up_no_call_and_every_line_is_out_by_the_exit():
    script = """
        class Stuck(logging.StreamHandler):
            def emit(self, record):
                may_go.wait()
                super().emit(record)

        may_go = threading.Event()
        set_up(handler=Stuck())
        world = join("a")
        for _ in range(11_000):
            world.barrier()
        may_go.set()
    """
    calls = [line for line in lines_of(script, "3", HCCL_ENTRY_LOG_ENABLE="1") if "Entry-" in line]
    logged = [line for line in calls if line.startswith("hccl DEBUG a: Entry-HcclBarrier #")]
    assert len(set(calls)) == 11_000
    assert 10_000 <= len(logged) < 11_000


def test_a_line_is_printed_once_the_interpreter_is_ending():
    script = """
        import atexit
        atexit.register(lambda: world.close())
        set_up()
        world = join("a")
    """
    assert lines_of(script) == ["hccl INFO a: opened", "hccl: a: closed"]


def test_a_child_logs_its_own_lines_although_its_parents_are_under_way():
    script = """
        def hold(record):
            if os.getpid() == parent:
                is_held.set()
                may_go.wait()
            return True

        parent, is_held, may_go = os.getpid(), threading.Event(), threading.Event()
        set_up()
        logging.getLogger("hccl").addFilter(hold)
        first, second = join("a"), join("b")
        is_held.wait()
        if os.fork() == 0:
            join("child").close()
            sys.exit()
        assert os.wait()[1] == 0
        may_go.set()
        first.close()
        second.close()
    """
    events = ["child: opened", "child: closed", "a: opened", "b: opened", "a: closed", "b: closed"]
    assert lines_of(script) == [f"hccl INFO {event}" for event in events]
