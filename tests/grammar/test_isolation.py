"""A grammar's cost is paid in processes of its own, at every token, and by no other output."""

import gc
import os
import resource
import signal
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest.mock import patch

import psutil
import pytest

from tests.processing.harness import allowed_ids, processor_for, tokenizer_in
from tests.support.hub import model_folder
from tests.support.waiting import wait_until
from tokenmill.children import ChildEndedError
from tokenmill.errors import RequestError
from tokenmill.grammar import matcher as matchers
from tokenmill.grammar.compiler import Compiler, Turns
from tokenmill.grammar.masks import MAX_BYTES

EXPLOSION = "a?" * 45_000


@pytest.fixture
def compiler():
    tokenizer = tokenizer_in(model_folder())
    with closing(Compiler(tokenizer, tokenizer.vocab_size, tokenizer.end_ids, frozenset)) as each:
        yield each


def matcher_for(compiler, regex, cancelled=lambda: False):
    return compiler.compile("regex", f"start: /{regex}/", cancelled)()


def write(matcher, text):
    for letter in text:
        matcher.accept(*tokenizer_in(model_folder()).encode(letter))
        matcher.allowed()


def fork_server(compiler):
    return psutil.Process(compiler._workers.forks._server.pid)


@pytest.mark.parametrize(("letter", "before"), [("x", 0), ("x", 70), ("[xy]", 70), ("[xy]", 300)])
def test_a_costly_regex_is_refused_wherever_its_cost_comes(compiler, letter, before):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with pytest.raises(RequestError, match="E1501"):
        write(matcher_for(compiler, letter * before + EXPLOSION), "x" * before + "aaa")
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 100_000


@pytest.mark.parametrize("written", ["", "ab"])
def test_a_copy_goes_its_own_way_and_its_fault_is_its_own(compiler, written):
    regex = "(ab)?(z[0-9]{3}|[xy]{70}" + ".?" * 45_000 + ")"
    original, fresh = matcher_for(compiler, regex), matcher_for(compiler, regex)
    write(original, written)
    write(fresh, written + "z1")
    with patch.object(matchers, "_MAX_COPIED_BYTES", MAX_BYTES):
        cheap, costly = original.copy(), original.copy()
    write(cheap, "z1")
    assert set(allowed_ids(cheap)) == set(allowed_ids(fresh)) != set(allowed_ids(original))
    with pytest.raises(RequestError, match="E1501"):
        write(costly, "x" * 70 + "aaa")
    write(original, "z123")
    assert original.is_complete()


def test_an_output_that_ends_their_process_costs_the_others_nothing(compiler):
    regex = "z[0-9]{3}|[xy]{70}" + ".?" * 45_000  # llguidance's own limits do not stop this one.
    costly, cheap = matcher_for(compiler, regex), matcher_for(compiler, regex)
    write(cheap, "z1")
    with pytest.raises(RequestError, match=r"E1501 .* 1 s a token, or too much memory"):
        write(costly, "x" * 70 + "aaa")
    write(cheap, "2")
    assert not cheap.is_complete()
    write(cheap, "3")
    assert cheap.is_complete()


def test_of_outputs_whose_steps_are_sent_together_only_the_costly_one_fails(compiler):
    regex, encode = "z[0-9]+|[xy]{70}" + ".?" * 45_000, tokenizer_in(model_folder()).encode
    cheap = [matcher_for(compiler, regex) for _ in range(2)]
    costly = matcher_for(compiler, regex)
    for each in cheap:
        write(each, "z")
    write(costly, "x" * 60)
    [process] = fork_server(compiler).children()
    process.suspend()  # The steps pile up meanwhile.
    cheap[0].accept(*encode("1"))
    steps = [(each, "2") for each in cheap]
    steps.insert(1, (costly, "x" * 10 + "aaa"))
    for each, text in steps:
        for letter in text:
            each.accept(*encode(letter))
    process.resume()
    with pytest.raises(RequestError, match="E1501"):
        costly.allowed()
    assert all(allowed_ids(each).size for each in cheap)


@pytest.mark.parametrize("with_server", [False, True])
def test_an_output_goes_on_when_its_process_is_killed(compiler, with_server):
    disturbed, calm = (matcher_for(compiler, "[ab]{2}[0-9]+") for _ in range(2))
    write(calm, "ab")
    write(disturbed, "a")
    server = fork_server(compiler)
    for process in server.children() + [server] * with_server:
        process.kill()
    write(disturbed, "b")
    assert allowed_ids(disturbed).tolist() == allowed_ids(calm).tolist()


def test_a_request_keeps_the_workers_of_a_compiler_that_is_dropped():
    tokenizer = tokenizer_in(model_folder())
    compiler = Compiler(tokenizer, tokenizer.vocab_size, tokenizer.end_ids, frozenset)
    new_matcher = compiler.compile("regex", "start: /[ab]{2}/", lambda: False)
    write(matcher := new_matcher(), "a")
    server = fork_server(compiler)
    del compiler
    gc.collect()
    assert matcher.accept(*tokenizer.encode("b")).result(60).is_complete
    del new_matcher
    gc.collect()
    assert not server.is_running()


def signal_each_new_process(patch, compiler, number):
    forks = compiler._started().forks
    fork = forks.fork
    patch.setattr(forks, "fork", lambda: os.kill((child := fork()).pid, number) or child)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_process_that_is_killed_gives_no_verdict(compiler, monkeypatch, number):
    with monkeypatch.context() as patch:
        signal_each_new_process(patch, compiler, number)
        with pytest.raises(ChildEndedError):
            matcher_for(compiler, "valid")
    assert not matcher_for(compiler, "valid").is_complete()


def test_a_cancel_ends_the_wait_for_a_grammar_and_its_process(compiler, monkeypatch):
    signal_each_new_process(monkeypatch, compiler, signal.SIGSTOP)
    with pytest.raises(CancelledError):
        matcher_for(compiler, "never compiled", lambda: True)
    assert fork_server(compiler).children() == []


def test_processes_and_threads_are_bounded_and_end(compiler, monkeypatch):
    monkeypatch.setattr(matchers, "_MAX_IDLE", 2)
    threads = set(threading.enumerate())
    outputs = [matcher_for(compiler, "[ab]+") for _ in range(100)]
    for each in outputs:
        write(each, "a")
    server = fork_server(compiler)
    assert len(server.children()) == 3
    del outputs, each
    for number in range(5):
        write(matcher_for(compiler, f"[ab]{number}"), "a")
    wait_until(lambda: len(server.children()) == 2)
    write(matcher_for(compiler, "[ab]+"), "ab")  # Its verdict has outlived its processes.
    compiler.close()
    wait_until(lambda: not server.is_running() and set(threading.enumerate()) <= threads)


@pytest.mark.parametrize(("padding", "other"), [(0, "bob"), (30_000, "ann")])
def test_slow_compiles_hold_up_no_other_caller_and_no_smaller_grammar(
    compiler, monkeypatch, padding, other
):
    try_out, held, release = matchers.Workers.try_out, [], threading.Event()

    def slowly(workers, source, *rest):
        if "slow" in source:
            held.append(source)
            release.wait()
        return try_out(workers, source, *rest)

    monkeypatch.setattr(matchers.Workers, "try_out", slowly)
    with ThreadPoolExecutor(3) as pool, ExitStack() as stack:
        stack.callback(release.set)
        for number in range(3):
            source = f"start: /slow{number}/" + " " * padding
            pool.submit(compiler.compile, "regex", source, lambda: False, "ann")
        wait_until(lambda: len(held) == 2)
        assert compiler.compile("regex", "start: /a/", lambda: False, other)().allowed().any()
        assert len(held) == 2


def test_only_a_grammar_that_has_waited_its_turn_lets_the_engine_go_first(compiler, monkeypatch):
    matcher_for(compiler, "alone")
    monkeypatch.setattr(compiler, "_compiling", Turns(1))
    with ExitStack() as turn:
        turn.enter_context(compiler._compiling.take(bool, (None, False)))
        matcher_for(compiler, "in a crowd", cancelled=turn.close)
    alone, crowded = (psutil.Process(each._child.pid).nice() for each in compiler._workers._all)
    assert crowded > alone == os.nice(0)


def test_a_request_that_is_cancelled_while_it_waits_does_not_use_its_turn():
    turns, answers = Turns(1), iter([False, True])
    with ExitStack() as turn:
        turn.enter_context(turns.take(bool))
        with pytest.raises(CancelledError), turns.take(lambda: turn.close() or next(answers)):
            pytest.fail("It has had its turn.")
    with turns.take(bool) as had_to_wait:
        assert not had_to_wait


def test_a_waiting_request_leaves_the_collector_little_to_walk():
    def validated(size):
        keys = {f"k{i}": {"type": ["integer", "null"]} for i in range(size)}
        return processor.validate({"prompt": "Hi", "json_schema": {"properties": keys}})

    processor = processor_for()
    validated(1)
    gc.collect()
    before, request = len(gc.get_objects()), validated(300)
    gc.collect()
    assert request.schemas and len(gc.get_objects()) - before < 300


@pytest.mark.parametrize("name", ["json_schema", "tools"])
def test_nothing_keeps_a_schema_once_its_request_has_gone(name):
    def send():
        part = {"$anchor": "part", "enum": ["to be forgotten"]}
        schema = {"type": "object", "properties": {"a": {"$ref": "#part"}}, "$defs": {"a": part}}
        value = [{"name": "f", "parameters": schema}] if name == "tools" else schema
        processor_for().validate({"prompt": "Hi", name: value})

    send()
    gc.collect()
    lists = (each for each in gc.get_objects() if type(each) is list and len(each) == 1)
    assert not any(type(each[0]) is str and each[0] == "to be forgotten" for each in lists)
