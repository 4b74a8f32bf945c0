//! A stand-in for the Hugging Face Hub on the loopback interface, with one repository: `o/r`.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use super::Sandbox;

/// What happens once half of a file has been sent.
#[derive(Clone, Copy)]
pub enum Fault {
    /// The connection closes, short of the length that was announced.
    Drops,
    /// The body ends as announced.
    EndsEarly,
    /// Nothing, until the client leaves.
    Stalls,
}

#[derive(Default)]
pub struct State {
    pub files: HashMap<String, Vec<u8>>,
    pub fault: Option<Fault>,
    pub token: Option<&'static str>,
    /// The file and the first byte of each download.
    pub downloads: Vec<(String, usize)>,
}

pub struct Hub(Arc<Mutex<State>>);

impl Hub {
    /// Starts the server, and makes a sandbox that downloads from it.
    pub fn start() -> (Self, Sandbox) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::<Mutex<State>>::default();
        let shared = Arc::clone(&state);
        // A client may hang up at any point, and that is no fault of the server.
        thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|client| _ = answer(client, &shared))
        });
        (
            Self(state),
            Sandbox {
                endpoint,
                ..Sandbox::new()
            },
        )
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn add(&self, name: &str, content: impl Into<Vec<u8>>) {
        self.state().files.insert(name.into(), content.into());
    }
}

fn answer(mut client: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let field = |prefix| request.iter().find_map(|line| line.strip_prefix(prefix));
    let name = field("GET /o/r/resolve/main/")
        .unwrap_or_default()
        .trim_end_matches(" HTTP/1.1");
    let refusal = |status| format!("HTTP/1.1 {status} No\r\nConnection: close\r\n\r\n");

    let mut state = state.lock().unwrap();
    if field("Authorization: Bearer ") != state.token {
        return client.write_all(refusal(401).as_bytes());
    }
    let Some(file) = state.files.get(name).cloned() else {
        return client.write_all(refusal(404).as_bytes());
    };
    let (start, end) = field("Range: bytes=").unwrap().split_once('-').unwrap();
    let start: usize = start.parse().unwrap();
    let (body, fault) = if end.is_empty() {
        state.downloads.push((name.into(), start));
        (&file[start..], state.fault)
    } else {
        (&file[..1], None)
    };
    drop(state);

    let sent = if fault.is_some() {
        &body[..body.len() / 2]
    } else {
        body
    };
    let length = if matches!(fault, Some(Fault::EndsEarly)) {
        sent.len()
    } else {
        body.len()
    };
    let (last, size, etag) = (
        start + body.len() - 1,
        file.len(),
        name.replace(['/', '.'], "_"),
    );
    write!(
        client,
        "HTTP/1.1 206 Partial Content\r\nConnection: close\r\nContent-Length: {length}\r\n\
         Content-Range: bytes {start}-{last}/{size}\r\nETag: \"{etag}\"\r\nX-Repo-Commit: c0\r\n\r\n"
    )?;
    client.write_all(sent)?;
    if matches!(fault, Some(Fault::Stalls)) {
        client.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}
