"""How three nodes are told to form a cluster, and asked how it stands, whatever runs them.

The questions are Erlang expressions, for `erl_call -e` or `rabbitmqctl eval`. Each gives a string.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from unimq.port import Unavailable

#: Evaluates an expression on the node with that index and returns the string, or raises `Unavailable`.
Ask = Callable[[int, str], str]

SIZE = 3
#: Stock nodes wait a minute for a frozen one, and on 3.x it stays apart from them once it has thawed.
SETTINGS = {"net_ticktime": "5", "cluster_partition_handling": "autoheal"}
#: A new leader takes back what a frozen node's consumers hold once it has failed to connect to that node.
ENVIRONMENT = {"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "-kernel net_setuptime 2"}
_SECONDS_TO_ANSWER = 5
#: The Raft cluster that holds the names of queues and exchanges, from 4.0.
_METADATA = "rabbit_metadata"

# A scratch queue holds nothing, and has no leader while it expires.
# On 4.x, `rabbit_amqqueue:list` would wait for a frozen node.
_QUEUES = """
    true = rabbit:is_running(),
    IsScratch = fun(Q) -> string:prefix(element(4, amqqueue:get_name(Q)), "unimq.scratch.") /= nomatch end,
    All = case erlang:function_exported(rabbit_db_queue, get_all, 0) of
        true -> rabbit_db_queue:get_all();
        false -> rabbit_amqqueue:list()
    end,
    Queues = [Q || Q <- All, amqqueue:get_type(Q) == rabbit_quorum_queue, not IsScratch(Q)],
"""
# A new leader takes writes from new channels only once it is on record, so both are asked.
_ROLES = f"""{_QUEUES}
    Metadata = [{{{_METADATA}, node()}} || whereis({_METADATA}) /= undefined],
    OnRecord = Metadata ++ [amqqueue:get_pid(Q) || Q <- Queues],
    Leading = [{{element(1, Row), node()}} || Row <- ets:tab2list(ra_state), element(2, Row) == leader],
    Line = fun({{Name, _}} = Id) -> io_lib:format("~ts=~s~n", [Name, lists:member(Id, Leading)]) end,
    lists:flatten(lists:map(Line, OnRecord)).
"""
_LAGGING = f"""{_QUEUES}
    Mine = [Q || Q <- Queues, lists:member(node(), maps:get(nodes, amqqueue:get_type_state(Q)))],
    Applied = fun(Id) -> case catch ra:local_query(Id, fun erlang:is_map/1, 1000) of
        {{ok, {{{{Index, _}}, _}}, _}} -> Index;
        _ -> silent
    end end,
    Goals = [{{Name, Applied(Leader)}} || {{Name, _}} = Leader <- lists:map(fun amqqueue:get_pid/1, Mine)],
    Reached = fun(Own, Goal) -> is_integer(Own) andalso is_integer(Goal) andalso Own >= Goal end,
    Lagging = [Name || {{Name, Goal}} <- Goals, not Reached(Applied({{Name, node()}}), Goal)],
    lists:flatten([io_lib:format("~ts ", [Name]) || Name <- Lagging]).
"""
_MEMBERS = "true = rabbit:is_running(), integer_to_list(length(rabbit_nodes:all_running()))."


def joining(node_names: Sequence[str]) -> dict[str, str]:
    """The settings of each node but the first, which must be running before they start."""
    peers = {f"cluster_formation.classic_config.nodes.{n}": name for n, name in enumerate(node_names, 1)}
    return {"cluster_formation.peer_discovery_backend": "classic_config", **peers}


def question(address: str, expression: str) -> tuple[list[str], str]:
    """erl_call's arguments and input. It takes milliseconds, where rabbitmqctl takes a second of CPU."""
    options = ["-r", "-timeout", str(_SECONDS_TO_ANSWER), "-fetch_stdout", "-no_result_term"]
    printing = f'io:put_chars(["answer:", begin {expression.rstrip().removesuffix(".")} end]).\n'
    return ["-address", address, *options, "-e"], printing


def answer(index: int, output: str, errors: str = "") -> str:
    if not output.startswith("answer:"):
        raise Unavailable(f"node {index} is not running, or not yet. {errors}".strip())
    return output.removeprefix("answer:")


def leader(ask: Ask, running: Sequence[int]) -> int:
    """The node that leads the most quorum queues, or the first that runs if there are none."""
    answers, problems = {}, []
    for index in running:
        try:
            answers[index] = dict(role.rsplit("=", 1) for role in ask(index, _ROLES).splitlines())
        except Unavailable as error:
            problems.append(str(error))
    if len(answers) <= SIZE // 2:
        raise Unavailable("; ".join([f"only {len(answers)} of {SIZE} nodes answer", *problems]))
    led = {name: index for index, roles in answers.items() for name in roles if roles[name] == "true"}
    # A queue that only some of the nodes know is being declared or deleted.
    if leaderless := set.intersection(*map(set, answers.values())) - set(led):
        raise Unavailable(f"no running node leads {', '.join(sorted(leaderless))}")
    counts = Counter(index for name, index in led.items() if name != _METADATA)
    return max(answers, key=lambda index: counts[index])


def check_caught_up(ask: Ask, index: int, running: int) -> None:
    """`running` is how many nodes it must have found, with itself."""
    if (found := int(ask(index, _MEMBERS))) < running:
        raise Unavailable(f"node {index} has found {found} of {running} nodes")
    if lagging := ask(index, _LAGGING).strip():
        raise Unavailable(f"node {index} has not caught up with the leaders of {lagging}")
