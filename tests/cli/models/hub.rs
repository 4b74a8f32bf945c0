//! A stand-in for the Hugging Face Hub on the loopback interface, with one repository: `o/r`.
//!
//! As on the Hub, large files (here, GGUF files) come from a store at another address.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

use super::Workspace;

/// What happens to one download.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The connection closes half way, short of the length that was announced.
    Drops,
    /// The body ends half way, as announced.
    EndsEarly,
    /// Nothing comes after the first half, until the client leaves.
    Stalls,
    /// It is served from its start, whatever range was asked for.
    IgnoresRange,
    Status(u16),
    /// A 429 asks for a wait of this many seconds, and a client that comes back sooner is refused.
    Limits(u64),
    /// A page comes in its place.
    Login,
    /// One byte is wrong.
    Corrupts,
    /// It drops, and meanwhile the main branch moves on to the next commit.
    Pushes,
}

type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub struct State {
    /// The files of each commit, by its number.
    pub commits: [Files; 2],
    pub main: usize,
    /// One for each of the next downloads.
    pub faults: VecDeque<Fault>,
    pub token: Option<&'static str>,
    /// Whether every request gets a login page.
    pub captive: bool,
    pub requests: usize,
    /// The file and the first byte of each download.
    pub downloads: Vec<(String, usize)>,
    store: String,
    limited_until: Option<Instant>,
}

pub struct Hub(Arc<Mutex<State>>);

pub fn commit(number: usize) -> String {
    number.to_string().repeat(40)
}

pub fn hash(name: &str, file: &[u8]) -> String {
    let as_git = [format!("blob {}\0", file.len()).as_bytes(), file].concat();
    let digest = match name.ends_with(".json") {
        true => digest(&SHA1_FOR_LEGACY_USE_ONLY, &as_git),
        false => digest(&SHA256, file),
    };
    digest.as_ref().iter().map(|b| format!("{b:02x}")).collect()
}

impl Hub {
    /// Starts the servers, and makes a workspace that downloads from them.
    pub fn start() -> (Self, Workspace) {
        let hub = Self(Arc::default());
        let [endpoint, store] = [false, true].map(|is_store| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let address = format!("http://{}", listener.local_addr().unwrap());
            let state = Arc::clone(&hub.0);
            // A client may hang up at any point, and that is no fault of the server.
            let serve = move |client| _ = answer(client, is_store, &state);
            thread::spawn(move || listener.incoming().flatten().for_each(serve));
            address
        });
        hub.state().store = store;
        let mut folder = Workspace::new();
        folder.endpoint = endpoint;
        (hub, folder)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    /// Adds a file to both commits.
    pub fn add(&self, name: &str, content: impl Into<Vec<u8>>) {
        let content = content.into();
        for files in &mut self.state().commits {
            files.insert(name.into(), content.clone());
        }
    }
}

fn answer(mut client: TcpStream, is_store: bool, state: &Mutex<State>) -> io::Result<()> {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let field = |prefix| request.iter().find_map(|line| line.strip_prefix(prefix));
    let Some((method, path)) = request.first().and_then(|line| line.split_once(' ')) else {
        return Ok(());
    };
    let path = path.trim_end_matches(" HTTP/1.1");
    let reply = |status: u16, fields: &str, length: usize| {
        let head = format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}");
        (&client).write_all(format!("{head}\r\n{fields}\r\n").as_bytes())
    };

    let mut state = state.lock().unwrap();
    state.requests += 1;
    if state.captive {
        return reply(200, "", 0);
    }
    if field("authorization: Bearer ") != state.token.filter(|_| !is_store) {
        return reply(401, "", 0);
    }
    if let Some(rest) = path.strip_prefix("/o/renamed/") {
        return reply(307, &format!("Location: /o/r/{rest}\r\n"), 0);
    }
    let number = |revision: &str| match revision {
        "main" => Some(state.main),
        "refs%2Fpr%2F1" => Some(1),
        _ => (0..2).find(|&number| commit(number) == revision),
    };
    if let Some(number) = path
        .strip_prefix("/api/models/o/r/revision/")
        .and_then(number)
    {
        let siblings = state.commits[number]
            .keys()
            .map(|name| json!({ "rfilename": name }));
        let body =
            json!({ "sha": commit(number), "siblings": Vec::from_iter(siblings) }).to_string();
        reply(200, "", body.len())?;
        return client.write_all(body.as_bytes());
    }
    let find = || {
        let (revision, name) = path.strip_prefix("/o/r/resolve/")?.split_once('/')?;
        let number = number(revision)?;
        Some((number, name, state.commits[number].get(name)?.clone()))
    };
    let Some((number, name, file)) = find() else {
        return reply(404, "", 0);
    };
    let (size, hash, commit) = (file.len(), hash(name, &file), commit(number));
    if name.ends_with(".gguf") && !is_store {
        let linked = format!("X-Linked-Size: {size}\r\nX-Linked-ETag: \"{hash}\"");
        let location = format!("Location: {}{path}", state.store);
        return reply(
            302,
            &format!("{location}\r\n{linked}\r\nX-Repo-Commit: {commit}\r\n"),
            0,
        );
    }
    if method == "HEAD" {
        return reply(
            200,
            &format!("ETag: W/\"{hash}\"\r\nX-Repo-Commit: {commit}\r\n"),
            size,
        );
    }

    let fault = state.faults.pop_front();
    if let Some(Fault::Limits(seconds)) = fault {
        state.limited_until = Some(Instant::now() + Duration::from_secs(seconds));
        return reply(429, &format!("Retry-After: {seconds}\r\n"), 0);
    }
    if state.limited_until.is_some_and(|end| Instant::now() < end) {
        return reply(403, "", 0);
    }
    let range = field("range: bytes=").filter(|_| fault != Some(Fault::IgnoresRange));
    let start = range.map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
    state.downloads.push((name.into(), start));
    state.main += usize::from(fault == Some(Fault::Pushes));
    drop(state);

    let mut body = file[start..].to_vec();
    match fault {
        Some(Fault::Status(status)) => return reply(status, "", 0),
        Some(Fault::Login) => body = b"<html>Log in</html>".repeat(size),
        Some(Fault::Corrupts) => body[size / 2] ^= 1,
        Some(Fault::EndsEarly) => body.truncate(body.len() / 2),
        _ => {}
    }
    reply(if range.is_some() { 206 } else { 200 }, "", body.len())?;
    if let Some(Fault::Drops | Fault::Stalls | Fault::Pushes) = fault {
        body.truncate(body.len() / 2);
    }
    client.write_all(&body)?;
    if fault == Some(Fault::Stalls) {
        client.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}
