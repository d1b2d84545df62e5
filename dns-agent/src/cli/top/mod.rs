//! `dns-agent top`

mod view;
mod window;

use std::{
    io::{self, IsTerminal},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};
use serde::Serialize;

use self::window::{Traffic, Window};
use super::{Error, Look, output};
use crate::control::{Request, Status, socket};

const REFRESH: Duration = Duration::from_secs(1);

#[derive(Serialize)]
struct Picture {
    #[serde(flatten)]
    traffic: Traffic,
    status: Status,
}

pub fn show(look: &Look) -> Result<(), Error> {
    let mut items = socket::ask(&look.state_dir, &Request::Trace(Default::default()))?;
    items.next().ok_or(socket::Error::Gone)??;
    let window = Arc::new(Mutex::new(Window::default()));
    let counted = window.clone();
    let counting = thread::spawn(move || {
        items
            .map_while(Result::ok)
            .for_each(|item| counted.lock().expect("nothing panics").count(item))
    });
    let status = || match counting.is_finished() {
        true => Err(socket::Error::Gone),
        false => socket::ask_once(&look.state_dir, &Request::Status),
    };
    let picture = || {
        let traffic = window.lock().expect("nothing panics").turn();
        Ok::<_, Error>(Picture { traffic, status: status()? })
    };
    if !look.json && io::stdout().is_terminal() {
        let result = watch(Picture { traffic: Traffic::default(), status: status()? }, picture);
        ratatui::restore();
        return result;
    }
    // Without a terminal there is one picture, or a line of JSON each second.
    loop {
        thread::sleep(REFRESH);
        output::print(look.json, &picture()?, view::as_text)?;
        if !look.json {
            return Ok(());
        }
    }
}

fn watch(mut shown: Picture, next: impl Fn() -> Result<Picture, Error>) -> Result<(), Error> {
    let (mut terminal, mut due_at) = (ratatui::try_init()?, Instant::now() + REFRESH);
    loop {
        terminal.draw(|frame| frame.render_widget(&shown, frame.area()))?;
        if !event::poll(due_at.saturating_duration_since(Instant::now()))? {
            (due_at, shown) = (Instant::now() + REFRESH, next()?);
        } else if let Event::Key(key) = event::read()?
            && (matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
                || key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL)
        {
            return Ok(());
        }
    }
}
