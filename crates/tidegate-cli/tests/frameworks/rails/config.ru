# frozen_string_literal: true

# Rails' router and controllers, with the routes that ../README.md lists.

require 'action_controller'
require 'action_dispatch'

# Each action reports its name, and the value that it read.
class ReportsController < ActionController::API
  include ActionController::Cookies
  include ActionController::HttpAuthentication::Token::ControllerMethods

  def page
    report params[:handler]
  end

  def sms
    report 'sms', params[:phone]
  end

  def sid
    report 'session', cookies[:sid]
  end

  def token
    report('token', authenticate_with_http_token { |token| token })
  end

  private

  def report(handler, value = nil)
    head :ok, x_handler: handler, x_value: Rack::Utils.escape(value)
  end
end

routes = ActionDispatch::Routing::RouteSet.new
routes.draw do
  post '/login', to: 'reports#page', handler: 'login'
  post '/login-help', to: 'reports#page', handler: 'help'
  post '/login/help', to: 'reports#page', handler: 'help'
  # This stands for a file in public/, which Rails serves before it tries any route.
  get '/app.js', to: 'reports#page', handler: 'script', format: false
  get '/app', to: 'reports#page', handler: 'app'
  delete '/x', to: 'reports#page', handler: 'delete'
  post '/x', to: 'reports#page', handler: 'upload'
  match '/sms', to: 'reports#sms', via: %i[get post]
  get '/session', to: 'reports#sid'
  get '/token', to: 'reports#token'
end

use Rack::MethodOverride
use Rack::Head
run routes
