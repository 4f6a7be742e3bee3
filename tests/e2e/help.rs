//! Each command's help and completions offer exactly the flags that it takes, and it objects to the other shared ones.

use std::collections::BTreeSet;
use std::process::Command;

use crate::workdir::{Answer, Workdir};

const WORKER_FLAGS: &str = "--memory --device --threads --engine --timeout --launcher \
                            --partition --account --time --slurm-option --node-binary";
const CLIENT_FLAGS: &str = "--server --ca-cert --timeout";
const CAP_FLAGS: &str = "--memory --devices --running --queued --hours --disk --sees-names";

/// Every command, with the operands that it needs and its flags besides `--help` and `--json`.
const COMMANDS: &[(&str, &str, &[&str])] = &[
    ("run", "guest.wasm", &[WORKER_FLAGS, "--dir --write --guest-memory"]),
    ("train", "train.yaml", &[WORKER_FLAGS]),
    ("plan", "train.yaml", &[WORKER_FLAGS]),
    ("data", "train.yaml", &["--memory --timeout --rows"]),
    ("export", "train.yaml", &["--memory --timeout"]),
    ("chat", "train.yaml", &[WORKER_FLAGS]),
    ("new", "project", &["--lang"]),
    ("doctor", "", &["--device --timeout --compile"]),
    (
        "serve",
        "--state state --listen 127.0.0.1:0 --timeout 5",
        &[
            "--memory --device --threads --timeout --state --listen --tls-cert --tls-key --behind-proxy",
            "--allow-model --share --host-memory --guest-memory --compile-seconds --log-limit",
        ],
    ),
    ("tenant", "list", &["--state"]),
    ("tenant add", "vision", &["--state", CAP_FLAGS]),
    ("tenant list", "", &["--state"]),
    ("tenant set", "vision", &["--state", CAP_FLAGS]),
    ("tenant remove", "vision", &["--state"]),
    ("tenant rotate", "vision", &["--state"]),
    (
        "submit",
        "train.yaml",
        &[
            CLIENT_FLAGS,
            "--memory --device --threads --dir --write --wait --name --restart --guest-memory --workers --host-memory",
        ],
    ),
    ("ps", "", &[CLIENT_FLAGS, "--all"]),
    ("logs", "1", &[CLIENT_FLAGS, "--follow --raw"]),
    ("cancel", "1", &[CLIENT_FLAGS]),
    ("push", "data", &[CLIENT_FLAGS]),
    ("ls", "", &[CLIENT_FLAGS]),
    ("pull", "data", &[CLIENT_FLAGS, "--force"]),
    ("rm", "data", &[CLIENT_FLAGS]),
    ("completions", "bash", &[]),
];

/// Each shared flag, with a value that is not its default.
const SHARED_FLAGS: [(&str, &str); 11] = [
    ("--memory", "1GiB"),
    ("--device", "cpu"),
    ("--threads", "1"),
    ("--engine", "candle"),
    ("--timeout", "5"),
    ("--launcher", "slurm"),
    ("--partition", "gpu"),
    ("--account", "lab"),
    ("--time", "10"),
    ("--slurm-option", "--qos=long"),
    ("--node-binary", "fthost"),
];

fn expected_flags(groups: &[&'static str]) -> BTreeSet<&'static str> {
    groups.iter().flat_map(|group| group.split_whitespace()).chain(["--help", "--json"]).collect()
}

fn stdout_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Returns the flags that have an entry in `help`. Descriptions are indented further than entries.
fn listed_flags(help: &str) -> BTreeSet<&str> {
    let entries = help.lines().filter(|line| line.starts_with("  -") || line.starts_with("      --"));
    entries.map(|line| line.split_whitespace().find(|word| word.starts_with("--")).unwrap()).collect()
}

fn listed_commands(help: &str) -> Vec<&str> {
    let entries = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    entries.map_while(|line| line.split_whitespace().next()).filter(|name| *name != "help").collect()
}

#[test]
fn the_top_help_is_short_and_names_every_command() {
    let work = Workdir::new();
    let help = stdout_of(&mut work.fthost("--help"));
    assert_eq!(listed_flags(&help), BTreeSet::from(["--help", "--json", "--version"]));
    assert!(help.lines().count() <= 40, "{help}");

    let mut commands = Vec::new();
    for name in listed_commands(&help) {
        commands.push(name.to_owned());
        let help = stdout_of(&mut work.fthost(&format!("{name} --help")));
        commands.extend(listed_commands(&help).iter().map(|action| format!("{name} {action}")));
    }
    assert_eq!(commands, COMMANDS.iter().map(|(name, ..)| *name).collect::<Vec<_>>());
}

#[test]
fn each_help_lists_only_the_flags_of_its_command() {
    let work = Workdir::new();
    for (name, _, flags) in COMMANDS {
        for request in [format!("{name} --help"), format!("{name} -h"), format!("help {name}")] {
            let help = stdout_of(&mut work.fthost(&request));
            assert_eq!(listed_flags(&help), expected_flags(flags), "{request}");
        }
    }
}

#[test]
fn bash_completes_only_the_flags_of_each_command() {
    let work = Workdir::new();
    work.write("fthost.bash", stdout_of(&mut work.fthost("completions bash")));
    let script = r#"source fthost.bash; COMP_WORDS=(fthost "$@") COMP_CWORD=$#
        _fthost fthost "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo -n "${COMPREPLY[@]}""#;
    for (name, _, flags) in COMMANDS {
        let mut bash = Command::new("bash");
        bash.current_dir(work.path(".")).args(["-c", script, "bash"]).args(name.split(' ')).arg("--");
        let offered = stdout_of(&mut bash);
        assert_eq!(offered.split(' ').collect::<BTreeSet<_>>(), expected_flags(flags), "{name}");
    }
}

#[test]
fn a_shared_flag_that_the_help_omits_is_refused_before_and_after_the_command() {
    let work = Workdir::new();
    for (name, operands, flags) in COMMANDS {
        let taken = expected_flags(flags);
        for (flag, value) in SHARED_FLAGS {
            let gets_a_notice = flag == "--memory" && name.starts_with("tenant");
            if taken.contains(flag) || gets_a_notice {
                continue;
            }
            for line in [format!("{name} {operands} {flag}={value}"), format!("{flag}={value} {name} {operands}")] {
                work.ask(&line).fails(2, "invalid", &[flag]);
            }
        }
    }
}

#[test]
fn a_shared_flag_has_the_same_effect_before_and_after_the_command() {
    let work = Workdir::new();
    let before = work.ask("--memory 1GiB --device cpu --threads 1 plan train.yaml");
    let after = work.ask("plan train.yaml --memory 1GiB --device cpu --threads 1");
    assert!(!before.stderr.contains("means nothing"), "{before:?}");
    let plan = before.ok();
    assert_eq!(plan["available_bytes"], 1 << 30);
    assert_eq!(plan["available_bytes"], after.ok()["available_bytes"]);

    work.ask("tenant add vision --state state --memory 1GiB").ok();
    for (line, gib) in [
        ("--memory 2GiB tenant set vision --state state", 2_u64),
        ("tenant --memory 3GiB --state state set vision", 3),
        ("--memory 1GiB tenant set vision --state state --memory 4GiB", 4),
    ] {
        assert_eq!(work.ask(line).ok()["tenants"][0]["caps"]["memory_bytes"], gib << 30, "{line}");
    }
}

#[test]
fn a_harmless_flag_that_the_help_omits_gets_a_notice() {
    let work = Workdir::new();
    work.ask("tenant add vision --state state --memory 1GiB").ok();
    for (line, flag) in [
        ("tenant list --state state --device auto", "--device"),
        ("--engine native tenant list --state state", "--engine"),
        ("new project --launcher local", "--launcher"),
        ("tenant list --state state --memory 2GiB", "--memory"),
        ("tenant rotate vision --state state --memory 2GiB", "--memory"),
        ("tenant remove vision --state state --memory 2GiB", "--memory"),
    ] {
        let Answer { code, stderr, .. } = work.fthost(line).output().unwrap().into();
        assert!(code == 0 && stderr.contains(&format!("notice: {flag} means nothing")), "{line}: {stderr}");
    }
}
