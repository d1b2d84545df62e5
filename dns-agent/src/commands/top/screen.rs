//! Counts the agent's traced queries, and shows them once a second.

use std::{
    io::{self, IsTerminal},
    sync::{Arc, Mutex},
    thread,
    time::{Duration, Instant},
};

use ratatui::crossterm::event::{self, Event, KeyCode, KeyModifiers};

use super::{
    view::{self, Dashboard},
    window::{Traffic, Window},
};
use crate::{
    commands::session::{Error, Session},
    control::{Request, socket},
};

const REFRESH: Duration = Duration::from_secs(1);

pub fn run(session: &Session) -> Result<(), Error> {
    let mut items =
        socket::request_stream(&session.state_dir, &Request::Trace(Default::default()))?;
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
        false => session.request(&Request::Status),
    };
    let dashboard = || {
        let traffic = window.lock().expect("nothing panics").end_second();
        Ok::<_, Error>(Dashboard { traffic, status: status()? })
    };
    if !session.prints_json && io::stdout().is_terminal() {
        let result = watch(Dashboard { traffic: Traffic::default(), status: status()? }, dashboard);
        ratatui::restore();
        return result;
    }
    // Without a terminal it prints one table, or a line of JSON each second.
    loop {
        thread::sleep(REFRESH);
        session.print(&dashboard()?, view::as_text)?;
        if !session.prints_json {
            return Ok(());
        }
    }
}

fn watch(mut shown: Dashboard, next: impl Fn() -> Result<Dashboard, Error>) -> Result<(), Error> {
    let mut terminal = ratatui::try_init()?;
    let mut due_at = Instant::now() + REFRESH;
    loop {
        terminal.draw(|frame| frame.render_widget(&shown, frame.area()))?;
        if !event::poll(due_at.saturating_duration_since(Instant::now()))? {
            due_at = Instant::now() + REFRESH;
            shown = next()?;
        } else if let Event::Key(key) = event::read()?
            && (matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
                || key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL)
        {
            return Ok(());
        }
    }
}
