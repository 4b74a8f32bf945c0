//! A stand-in for the Hugging Face Hub on the loopback interface, with one repository: `o/r`.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use super::Workspace;

/// What happens once half of a file has been sent.
#[derive(Clone, Copy)]
pub enum Fault {
    /// The connection closes, short of the length that was announced.
    Drops,
    /// The same, but a resumed download is served whole.
    DropsOnce,
    /// The same, and ranges are not served.
    CannotResume,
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
    /// Starts the server, and makes a workspace that downloads from it.
    pub fn start() -> (Self, Workspace) {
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
        let mut folder = Workspace::new();
        folder.endpoint = endpoint;
        (Self(state), folder)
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
    let (method, path) = request
        .first()
        .and_then(|line| line.split_once(' '))
        .unwrap_or_default();
    let path = path.trim_end_matches(" HTTP/1.1");
    let reply = |status, fields: &str| {
        write!(
            &client,
            "HTTP/1.1 {status} -\r\nConnection: close\r\n{fields}\r\n"
        )
    };

    let mut state = state.lock().unwrap();
    let (token, stored) = (
        field("Authorization: Bearer "),
        path.strip_prefix("/store/"),
    );
    if token != state.token {
        return reply(401, "");
    }
    if let Some(rest) = path.strip_prefix("/o/renamed/") {
        return reply(307, &format!("Location: /o/r/{rest}\r\n"));
    }
    let name = stored
        .or(path.strip_prefix("/o/r/resolve/main/"))
        .unwrap_or_default();
    let Some(file) = state.files.get(name).cloned() else {
        return reply(404, "");
    };
    let size = file.len();
    match (method, stored) {
        // The Hub keeps large files elsewhere, and answers for small ones itself.
        (_, None) if name.ends_with(".gguf") => {
            let location = format!("Location: /store/{name}\r\nContent-Length: 0\r\n");
            return reply(
                302,
                &format!("{location}X-Repo-Commit: c0\r\nX-Linked-Size: {size}\r\n"),
            );
        }
        ("HEAD", _) => {
            return reply(
                200,
                &format!("X-Repo-Commit: c0\r\nContent-Length: {size}\r\n"),
            );
        }
        _ => {}
    }
    let start: usize = field("Range: bytes=")
        .unwrap()
        .trim_end_matches('-')
        .parse()
        .unwrap();
    state.downloads.push((name.into(), start));
    let fault = state.fault;
    drop(state);

    let body = &file[start..];
    let sent = match fault {
        None => body,
        Some(Fault::DropsOnce) if start > 0 => body,
        Some(_) => &body[..body.len() / 2],
    };
    let length = if matches!(fault, Some(Fault::EndsEarly)) {
        sent.len()
    } else {
        body.len()
    };
    let status = if matches!(fault, Some(Fault::CannotResume)) {
        200
    } else {
        206
    };
    reply(status, &format!("Content-Length: {length}\r\n"))?;
    client.write_all(sent)?;
    if matches!(fault, Some(Fault::Stalls)) {
        client.read_to_end(&mut Vec::new())?;
    }
    Ok(())
}
