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
    window::{Order, Traffic, Window},
};
use crate::{
    commands::{
        session::{Error, Session},
        trace,
    },
    control::{Request, Status, TraceFilter, socket},
};

const REFRESH: Duration = Duration::from_secs(1);

pub fn run(filter: TraceFilter, order: Order, session: &Session) -> Result<(), Error> {
    let items = trace::begin(filter, session)?;
    let first: Status = session.request(&Request::Status)?;
    let window = Arc::new(Mutex::new(Window::new(&first.zone.domain)));
    let counted = window.clone();
    let counting = thread::spawn(move || {
        items
            .map_while(Result::ok)
            .for_each(|item| counted.lock().expect("nothing panics").count(item))
    });
    let window = || window.lock().expect("nothing panics");
    let next = |order| {
        if counting.is_finished() {
            return Err(Error::from(socket::Error::Gone));
        }
        window().end_second();
        let traffic = window().traffic(order);
        Ok(Dashboard { traffic, status: session.request(&Request::Status)?, order })
    };
    if !session.prints_json && io::stdout().is_terminal() {
        let first = Dashboard { traffic: Traffic::default(), status: first, order };
        let result = watch(first, next, |order| window().traffic(order));
        ratatui::restore();
        return result;
    }
    // Without a terminal it prints one table, or a line of JSON each second.
    loop {
        thread::sleep(REFRESH);
        session.print(&next(order)?, view::as_text)?;
        if !session.prints_json {
            return Ok(());
        }
    }
}

fn watch(
    mut shown: Dashboard,
    next: impl Fn(Order) -> Result<Dashboard, Error>,
    sorted: impl Fn(Order) -> Traffic,
) -> Result<(), Error> {
    let mut terminal = ratatui::try_init()?;
    let mut due_at = Instant::now() + REFRESH;
    loop {
        terminal.draw(|frame| frame.render_widget(&shown, frame.area()))?;
        if !event::poll(due_at.saturating_duration_since(Instant::now()))? {
            due_at = Instant::now() + REFRESH;
            shown = next(shown.order)?;
        } else if let Event::Key(key) = event::read()? {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Char('s') => {
                    shown.order = shown.order.next();
                    shown.traffic = sorted(shown.order);
                }
                _ => {}
            }
        }
    }
}
