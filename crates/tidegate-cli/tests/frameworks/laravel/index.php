<?php

// The front controller, with the routes that ../README.md lists. It does what Laravel's HTTP kernel
// does with a request, without the files and folders of a whole application.

use Illuminate\Container\Container;
use Illuminate\Events\Dispatcher;
use Illuminate\Foundation\Http\Middleware\TrimStrings;
use Illuminate\Http\Request;
use Illuminate\Http\Response;
use Illuminate\Routing\Router;
use Symfony\Component\HttpKernel\Exception\HttpExceptionInterface;

require 'Illuminate/autoload.php';

$report = fn (string $handler, mixed $value = '') => new Response(headers: [
    'X-Handler' => $handler,
    'X-Value' => rawurlencode(is_array($value) ? json_encode($value) : (string) $value),
]);

$container = new Container();
$router = new Router(new Dispatcher($container), $container);

$router->post('/login', fn () => $report('login'));
$router->post('/login-help', fn () => $report('help'));
$router->post('/login/help', fn () => $report('help'));
$router->get('/app', fn () => $report('app'));
$router->get('/app.js', fn () => $report('script'));
$router->delete('/x', fn () => $report('delete'));
$router->post('/x', fn () => $report('upload'));
$router->any('/sms', fn (Request $request) => $report('sms', $request->input('phone')));
$router->get('/session', fn (Request $request) => $report('session', $request->cookie('sid')));
$router->get('/token', fn (Request $request) => $report('token', $request->bearerToken()));

$request = Request::capture();
$container->instance(Request::class, $request);

try {
    $response = (new TrimStrings())->handle($request, $router->dispatch(...));
} catch (HttpExceptionInterface $error) {
    $response = new Response('', $error->getStatusCode());
}
$response->send();
