//! Downloads that go wrong, and the settings that they follow.

use std::fs;
use std::process::{Command, Stdio};

use super::Workspace;
use super::fixture::Gguf;
use super::hub::{Fault, Hub, commit, hash};
use crate::support::{await_that, exits, signal};

const FETCH: &str = "fetch hf://o/r/m.gguf";
const REPO: &str = "hf/hub/models--o--r";

fn model(name: &str) -> Vec<u8> {
    Gguf::default().matrix(name).bytes()
}

fn with_model() -> (Hub, Workspace) {
    let (hub, folder) = Hub::start();
    hub.add("m.gguf", model("old"));
    hub.state().commits[1].insert("m.gguf".into(), model("new"));
    (hub, folder)
}

/// The file whose path a command prints.
fn fetched(command: Command) -> Vec<u8> {
    fs::read(exits(&mut command.into(), 0).0.trim_end()).unwrap()
}

fn with(mut command: Command, variables: &[(&str, &str)]) -> Command {
    command.envs(variables.iter().copied());
    command
}

#[test]
fn a_download_goes_on_through_faults_and_stays_at_its_commit() {
    use Fault::*;
    for faults in [
        &[Drops, Status(503), EndsEarly][..],
        &[Drops, IgnoresRange],
        &[Pushes],
    ] {
        let (hub, folder) = with_model();
        hub.state().faults.extend(faults);
        assert_eq!(fetched(folder.command(FETCH)), model("old"));
        assert_eq!(
            hub.state().downloads.len(),
            faults.len() + usize::from(!faults.contains(&IgnoresRange))
        );
    }
}

#[test]
fn what_came_before_a_failure_or_a_signal_is_not_downloaded_again() {
    let (hub, folder) = with_model();
    let size = model("old").len();
    hub.state()
        .faults
        .extend([Fault::Drops, Fault::Status(403), Fault::Stalls]);
    folder.refuses(FETCH, "hf://o/r/m.gguf: access is refused");

    let mut child = folder.command(FETCH).stderr(Stdio::null()).spawn().unwrap();
    let partial = folder.path(format!(
        "{REPO}/blobs/{}.incomplete",
        hash("", &model("old"))
    ));
    await_that(|| fs::read(&partial).unwrap().len() == size * 3 / 4);
    signal(&child, libc::SIGINT);
    assert_eq!(child.wait().unwrap().code(), Some(130));

    assert_eq!(fetched(folder.command(FETCH)), model("old"));
    assert_eq!(hub.state().downloads.last().unwrap().1, size * 3 / 4);
    assert!(!partial.exists());
}

#[test]
fn a_wait_that_the_server_asks_for_is_kept_unless_it_is_long() {
    let (hub, folder) = with_model();
    hub.state().faults.extend([3600, 1].map(Fault::Limits));
    folder.refuses(FETCH, "a wait of 3600 s");
    assert_eq!(fetched(folder.command(FETCH)), model("old"));
}

#[test]
fn a_slice_follows_its_repository() {
    let (hub, folder) = Hub::start();
    let layers = |role| {
        let file = Gguf::default().matrix(&format!("blk.0.{role}"));
        file.matrix("blk.1.ffn_up").bytes()
    };
    for (commit, role) in ["old", "new"].into_iter().enumerate() {
        hub.state().commits[commit].insert("m-Q4_0.gguf".into(), layers(role));
        hub.state().main = commit;
        let slice = fetched(folder.command("fetch o/r:Q4_0 --layers 1"));
        assert!(String::from_utf8_lossy(&slice).contains(&format!("blk.0.{role}")));
    }
}

#[test]
fn a_file_name_with_terminal_escapes_is_refused_and_spelt_out() {
    let (hub, folder) = Hub::start();
    hub.add("\x1b[31m-Q4_0.gguf", model("red"));
    let cause = r"\u{1b}[31m-Q4_0.gguf: its name has control characters";
    folder.refuses("fetch o/r:Q4_0", cause);
}

#[test]
fn what_lacks_the_hubs_hash_is_not_cached() {
    let (hub, folder) = with_model();
    for (fault, cause) in [
        (Fault::Login, "an HTML page"),
        (Fault::Corrupts, "the Hub's hash"),
    ] {
        hub.state().faults.push_back(fault);
        folder.refuses(FETCH, cause);
        assert_eq!(
            fs::read_dir(folder.path(REPO).join("blobs"))
                .unwrap()
                .count(),
            0
        );
    }
    hub.state().captive = true;
    folder.refuses(FETCH, "login page");
    folder.refuses("fetch o/r:Q4_0", "login page");
    hub.state().captive = false;
    assert_eq!(fetched(folder.command(FETCH)), model("old"));
}

#[test]
fn shards_come_from_one_commit() {
    let (hub, folder) = Hub::start();
    for (commit, shard) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let file = Gguf::default()
            .shard(shard, 2)
            .matrix(&format!("c{commit}.{shard}"));
        let name = format!("m-0000{}-of-00002.gguf", shard + 1);
        hub.state().commits[commit].insert(name, file.bytes());
    }
    hub.state().faults.push_back(Fault::Pushes);
    let (csv, _) = folder.succeeds("inspect hf://o/r/m-00001-of-00002.gguf --csv -");
    assert!(csv.contains("c0.0,") && csv.contains("c0.1,"), "{csv}");
}

#[test]
fn the_cache_has_the_layout_of_the_hubs_clients() {
    let (hub, folder) = with_model();
    hub.add("q/same.gguf", model("same"));
    folder.succeeds("fetch hf://o/r/q/same.gguf");
    let link = folder.path(format!("{REPO}/snapshots/{}/q/same.gguf", commit(0)));
    let blob = format!("../../../blobs/{}", hash("", &model("same")));
    assert_eq!(fs::read_link(link).unwrap().to_str().unwrap(), blob);
    assert_eq!(
        folder.read(&format!("{REPO}/refs/main")),
        commit(0).as_bytes()
    );

    // A file that a new commit leaves as it was is not downloaded again.
    hub.state().main = 1;
    assert_eq!(fetched(folder.command(FETCH)), model("new"));
    assert_eq!(
        fetched(folder.command("fetch hf://o/r/q/same.gguf")),
        model("same")
    );
    assert_eq!(hub.state().downloads.len(), 2);
}

#[test]
fn a_revision_or_a_quant_picks_the_file() {
    let (hub, folder) = with_model();
    for name in [
        "a-BF16",
        "a-F16",
        "a-IQ4_K_M",
        "a-Q4_K_M",
        "a-Q4_K",
        "0-mmproj-F16",
    ] {
        hub.add(&format!("{name}.gguf"), model(name));
    }
    for (address, name) in [
        ("hf://o/r@refs/pr/1/m.gguf", "new"),
        (&format!("hf://o/r/blob/{}/m.gguf", commit(0)), "old"),
        ("o/r:f16", "a-F16"),
        ("o/r:Q4_K", "a-Q4_K"),
        ("o/r", "a-Q4_K_M"),
    ] {
        assert_eq!(
            fetched(folder.command(&format!("fetch {address}"))),
            model(name)
        );
    }
    folder.succeeds("inspect o/r:Q4_K_M");
    folder.refuses("inspect o/r:Q8_0", "has no Q8_0, only:\n  a-BF16.gguf\n");

    let requests = hub.state().requests;
    let offline = |line| with(folder.command(line), &[("HF_HUB_OFFLINE", "1")]);
    assert_eq!(fetched(offline("fetch o/r:f16")), model("a-F16"));
    let (_, error) = exits(&mut offline("fetch hf://o/r/a-BF16.gguf").into(), 2);
    assert!(error.contains("HF_HUB_OFFLINE is set"), "{error}");
    assert_eq!(hub.state().requests, requests);
}

#[test]
fn the_cache_is_where_the_hubs_clients_have_it() {
    let (_hub, folder) = with_model();
    let home = folder.path("home");
    for (variable, value, place) in [
        ("HF_HUB_CACHE", "~/a", "a"),
        ("HF_HOME", "~/b", "b/hub"),
        ("XDG_CACHE_HOME", "~/c", "c/huggingface/hub"),
        ("HF_HOME", "", ".cache/huggingface/hub"),
    ] {
        let mut command = folder.command(FETCH);
        command
            .env_remove("HF_HOME")
            .env("HOME", &home)
            .env(variable, value);
        let (path, _) = exits(&mut command.into(), 0);
        assert!(
            path.starts_with(home.join(place).join("models--o--r").to_str().unwrap()),
            "{path}"
        );
    }
    let homeless = with(
        folder.command(FETCH),
        &[("HF_HOME", ""), ("HOME", "nowhere")],
    );
    assert!(exits(&mut homeless.into(), 2).1.contains("no home folder"));
}

#[test]
fn no_proxy_is_heeded() {
    let ((_hub, folder), (proxy, of_proxy)) = (with_model(), Hub::start());
    let variables = [
        ("HTTP_PROXY", &*of_proxy.endpoint),
        ("NO_PROXY", "localhost,127.0.0.1"),
    ];
    assert_eq!(
        fetched(with(folder.command(FETCH), &variables)),
        model("old")
    );
    assert_eq!(proxy.state().requests, 0);
}

#[test]
fn the_token_goes_to_the_hub_alone_and_is_never_shown() {
    let (hub, folder) = with_model();
    hub.state().token = Some("test-token");
    folder.refuses(FETCH, "set HF_TOKEN");
    fetched(with(
        folder.command("fetch hf://o/renamed/m.gguf"),
        &[("HF_TOKEN", "test-token\n")],
    ));

    folder.write("hf/token", "test-token\nsecond line");
    let (_, error) = folder.run(FETCH, 2);
    assert!(
        error.contains("more than a token") && !error.contains("test-token"),
        "{error}"
    );
    folder.write("hf/token", "\u{feff}test-token\r\n");
    folder.succeeds(FETCH);
}
