"""Scripts are followed as bash would run them, and are never run."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from autotune import InvalidInput
from autotune.frameworks.user_files.shell import Script
from autotune.frameworks.user_files.text import Text

SCRIPTS = [
    "A=1\nf() { local A=4; B=$A; }\nf\n( A=5; C=6 )\nA=7 | cat\nlaunch $A $B ${C:-none}",
    "read -r -d '' A <<END\n--x 1\n  --y 2\nEND\nB=$(cat <<END\n--z $#\nEND\n)\nlaunch $A $B",
    "A=1; export B=2; bash -c 'launch ${A:-unset} $B $1' name first",
    'A=$1; if [ "$A" == "" ]; then A=3; fi; launch $A',
    'f() { shift; launch "$@" $#; }\nX=$1\nf a b ${X:-c}',
    "case x in (a) A=1 ;; (x) (A=3); A=${A:-2} ;; esac; launch $A",
    'A=1; B="$A 2"; launch $B "$B" \'$B\' ${A}x "" a\\ b',
    'A=${UNSET:-4}; : ${B:=5}; C=${A:+yes}${UNSET:+no}; launch $A $B $C ${1:-first} "$@"',
    'ARGS=(\n  --a 1  # it\'s a comment (really)\n  "--b 2"\n)\n'
    'ARGS+=(--c)\nlaunch "${ARGS[@]}" ${#ARGS[@]} ${ARGS[1]}',
    'A="--x 1 \\\n  --y 2\n"\nA+=" --z"\nB="$B --w"\nlaunch $A \\\n   $B # done',
    "N=2; G=8; W=$((N * $G / (1 + 1))); X=$(expr $W \\* 2); Y=`expr 1 + "
    "2`; launch $W $X $Y $((2**3))",
    'S=7B\nif [ "$S" = 3B ]; then L=1\nelif [[ $S == 7* && -z "$NO" ]]; '
    "then L=2\nelse L=3; fi\nlaunch $L",
    "S=b\ncase $S in\n  a) L=1 ;;\n  b|c)\n    L=2\n    ;;\n  *) L=3 ;;\nesac\nlaunch $L",
    "TP=2; [ $TP -gt 1 ] && F=--sp; [ $TP -eq 1 ] || G=--x; if (( TP > 4 "
    ")); then G=no; fi; launch $F $G",
    "run() {\n  launch $1 $LATE\n}\nfunction unused {\n  launch no\n}\nLATE=2\nrun one",
    "CMD=\"launch --fsdp 'a b'\"\necho $CMD\neval $CMD",
    'export CMD="launch --n 2"\nbash -c "$CMD --m 3" 2>&1 > /dev/stdout | cat',
    "A=1\nA=2 true\nfor n in 4; do launch $A $n; done",
    "while [[ $# -gt 0 ]]; do A=2; shift; done\nA=${A:-1}\ncat <<EOF "
    '>/dev/null\nA=3 "\nEOF\nlaunch $A',
    "launch --a 1 `# why` \\\n  `# --b 2` \\\n  --c",
    "G=4,5,6; A=$(echo $G | tr ',' '\\n' | wc -l); B=$(echo \"$G\" | awk -F',' '{print NF}')\n"
    "let C=12/A; launch $A $B $C",
    'A=1; [ "$DEBUG" = 1 ] && A=2; if [[ $MODE != quick ]]; then B=3; fi; [ "$A" ] && C=4\n'
    "[ -z ${D+x} ] && D=5; launch $A $B $C $D",
]


def followed(text):
    script = Script(lambda name, folder: None)
    script.follow(Text.of_file("script", text))
    launches = [[word.string for word in command.words] for command in script.trace.commands]
    return next(words[1:] for words in launches if words[0] == "launch")


@pytest.mark.parametrize("text", SCRIPTS, ids=range(len(SCRIPTS)))
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_arguments_are_those_that_bash_gives(require, text, ending):
    require(shutil.which("bash"), "bash is not installed")
    stand_in = "launch() { printf '@%s\\n' \"$@\"; }; export -f launch\n"
    printed = subprocess.check_output(
        ["bash", "-c", stand_in + text], text=True, env={"PATH": "/usr/bin:/bin"}
    )

    expected = [line[1:] for line in printed.splitlines() if line.startswith("@")]

    assert followed(text.replace("\n", ending)) == expected


def test_nothing_is_run_and_the_environment_is_not_read(save, read, monkeypatch):
    monkeypatch.setenv("SIZE", "4")
    text = """
        touch ran
        STEPS=$(touch ran; echo 2)
        python t.py --per_device_train_batch_size $SIZE --gradient_accumulation_steps $STEPS $MORE
    """

    with pytest.raises(InvalidInput, match=r"size \(\$SIZE\), .*steps \(\$\(touch\)\) could not"):
        read(save("run.sh", text), model="gpt-4b", gpus=2)

    assert not Path("ran").exists()
    assert "$MORE may hold" in read("run.sh", model="gpt-4b", gpus=2, global_batch=8)["told"]


def test_variable_that_depends_on_an_undecided_condition_is_named(save, read):
    text = """
        SIZE=1
        ARGS="--bf16 --gradient_accumulation_steps 2"
        if [ -f /some/file ]; then
            SIZE=4
            ARGS="$ARGS --gradient_checkpointing"
        fi
        python train.py --per_device_train_batch_size $SIZE $ARGS
    """

    with pytest.raises(
        InvalidInput, match=r"(?s)\(\$SIZE\).*checkpointing \(\$ARGS\).* precision bf16"
    ):
        read(save("run.sh", text), model="gpt-4b", gpus=2)


def test_batch_script_with_sourced_variables_and_a_config_that_it_writes(save, read):
    save("jobs/sizes.sh", "TP=2\nZERO=1\n")
    text = """
        #!/bin/bash
        #SBATCH -N 4
        #SBATCH --gres=gpu:h100:4  # for each node
        source $(dirname $0)/sizes.sh
        pip install deepspeed
        CONFIG=/tmp/ds.$SLURM_JOBID.json
        cat <<EOT > $CONFIG
        {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": $ZERO}}
        EOT
        export LAUNCHER="python -u -m torch.distributed.run --nnodes $SLURM_NNODES \\
            --nproc_per_node $SLURM_GPUS_ON_NODE"
        export CMD="`pwd`/pretrain_gpt.py --tensor-model-parallel-size $TP --global-batch-size 64 \\
            --fp16 --deepspeed --deepspeed_config $CONFIG"
        srun --wait=60 bash -c "$LAUNCHER --node_rank \\$SLURM_PROCID $CMD" 2>&1 | tee log
    """

    found = read(save("jobs/run.slurm", text), model="gpt-4b")

    expected = {"gpus": 16, "gpus_per_node": 4, "gpu": "h100-80gb", "tp": 2, "zero": 1}
    expected |= {"micro_batch": 2, "framework": "megatron-deepspeed"}
    assert {key: found[key] for key in expected} == expected


def test_config_that_is_not_found_is_named_until_it_is_given(save, read):
    script = save("run.sh", "deepspeed --include localhost:0,1,2 t.py --deepspeed $CONFIG --bf16")
    config = save("mine.json", json.dumps({"zero_optimization": {"stage": 2}}))

    with pytest.raises(InvalidInput, match=r"sharding, since \$CONFIG was not found"):
        read(script, model="gpt-4b", global_batch=6)
    together = read(script, config, "micro_batch=1", model="gpt-4b", global_batch=6)

    assert (together["gpus"], together["zero"]) == (3, 2)
    assert "not found" not in together["told"]
