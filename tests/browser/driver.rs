//! As much of the WebDriver protocol as the test needs.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

/// A headless Chromium, closed when dropped.
pub struct Browser {
    driver: Child,
    session: String,
}

impl Browser {
    pub fn start() -> Self {
        let mut driver = Command::new("chromedriver")
            .arg("--port=0")
            .stdout(Stdio::piped())
            .spawn()
            .expect("chromedriver is on PATH");
        let mut lines = BufReader::new(driver.stdout.as_mut().unwrap())
            .lines()
            .map(Result::unwrap);
        let port = lines.find_map(|line| {
            let (_, port) = line.split_once("successfully on port ")?;
            port.trim_end_matches('.').parse::<u16>().ok()
        });
        let session = format!(
            "http://127.0.0.1:{}/session",
            port.expect("chromedriver starts")
        );
        let mut browser = Self { driver, session };

        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--window-size=1200,900",
        ];
        // SAFETY: geteuid takes nothing and cannot fail.
        if unsafe { libc::geteuid() } == 0 {
            // Chromium will not start as root with its sandbox on.
            args.push("--no-sandbox");
        }
        let wanted = json!({"goog:chromeOptions": {"args": args}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let opened = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session += &format!("/{}", opened["sessionId"].as_str().unwrap());
        browser
    }

    pub fn open(&self, path: &Path) {
        self.post("/url", json!({"url": format!("file://{}", path.display())}));
    }

    /// Makes the system's theme `light` or `dark`.
    pub fn prefer(&self, theme: &str) {
        let features = json!([{"name": "prefers-color-scheme", "value": theme}]);
        self.emulate("setEmulatedMedia", json!({"features": features}));
    }

    /// Makes the window a phone's screen, or with `media` `print`, a sheet of paper.
    pub fn resize(&self, media: &str, width: u32, height: u32) {
        let size =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.emulate("setDeviceMetricsOverride", size);
        self.emulate("setEmulatedMedia", json!({"media": media}));
    }

    fn emulate(&self, command: &str, params: Value) {
        let command = format!("Emulation.{command}");
        self.post(
            "/goog/cdp/execute",
            json!({"cmd": command, "params": params}),
        );
    }

    /// Presses `back` or `refresh`.
    pub fn press(&self, button: &str) {
        self.post(&format!("/{button}"), json!({}));
    }

    pub fn click(&self, selector: &str) {
        self.post(&format!("{}/click", self.find(selector)), json!({}));
    }

    pub fn type_into(&self, selector: &str, text: &str) {
        self.post(
            &format!("{}/value", self.find(selector)),
            json!({"text": text}),
        );
    }

    pub fn eval(&self, expression: &str) -> Value {
        // A frame can come before an event that a click has queued, such as `hashchange`. A timer cannot.
        let settled = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))";
        let script = format!("return {settled}.then(() => {expression})");
        self.post("/execute/sync", json!({"script": script, "args": []}))
    }

    /// The text of each element that `selector` matches.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let all =
            format!("[...document.querySelectorAll({selector:?})].map(node => node.textContent)");
        serde_json::from_value(self.eval(&all)).unwrap()
    }

    pub fn style(&self, selector: &str, property: &str) -> Value {
        self.eval(&format!(
            "getComputedStyle(document.querySelector({selector:?})).{property}"
        ))
    }

    /// Script errors, and anything that the page tried to fetch and was denied.
    pub fn errors(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"}))
    }

    fn find(&self, selector: &str) -> String {
        let found = self.post(
            "/element",
            json!({"using": "css selector", "value": selector}),
        );
        let id = found.as_object().unwrap().values().next().unwrap();
        format!("/element/{}", id.as_str().unwrap())
    }

    fn post(&self, path: &str, body: Value) -> Value {
        let request = ureq::post(format!("{}{path}", self.session)).config();
        let request = request.http_status_as_error(false).proxy(None).build();
        let mut reply = request.send(body.to_string()).unwrap();
        let mut answer: Value = serde_json::from_reader(reply.body_mut().as_reader()).unwrap();
        assert!(reply.status().is_success(), "{body}: {answer}");
        answer["value"].take()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        _ = ureq::delete(&self.session).call();
        _ = self.driver.kill();
        _ = self.driver.wait();
    }
}
