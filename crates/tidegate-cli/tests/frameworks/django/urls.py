"""The routes that ../README.md lists, and the admin site."""

from urllib.parse import quote

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.urls import path
from django.views import View
from django.views.decorators.csrf import csrf_exempt


def report(handler: str, value: str = "") -> HttpResponse:
    return HttpResponse(headers={"X-Handler": handler, "X-Value": quote(value)})


class Login(View):
    def post(self, request: HttpRequest) -> HttpResponse:
        return report("login")


class Help(View):
    def post(self, request: HttpRequest) -> HttpResponse:
        return report("help")


class App(View):
    def get(self, request: HttpRequest) -> HttpResponse:
        return report("app")


class Script(View):
    def get(self, request: HttpRequest) -> HttpResponse:
        return report("script")


class Resource(View):
    def post(self, request: HttpRequest) -> HttpResponse:
        # Django reads a body only on demand, and a server that leaves one unread resets the connection.
        request.read()
        return report("upload")

    def delete(self, request: HttpRequest) -> HttpResponse:
        return report("delete")


class Sms(View):
    def get(self, request: HttpRequest) -> HttpResponse:
        return report("sms", request.GET.get("phone", ""))

    def post(self, request: HttpRequest) -> HttpResponse:
        return report("sms", request.POST.get("phone") or request.GET.get("phone", ""))


class Session(View):
    def get(self, request: HttpRequest) -> HttpResponse:
        return report("session", request.COOKIES.get("sid", ""))


urlpatterns = [
    path("admin/", admin.site.urls),
    path("login", csrf_exempt(Login.as_view())),
    path("login-help", csrf_exempt(Help.as_view())),
    path("login/help", csrf_exempt(Help.as_view())),
    path("app", App.as_view()),
    path("app.js", Script.as_view()),
    path("x", csrf_exempt(Resource.as_view())),
    path("sms", csrf_exempt(Sms.as_view())),
    path("session", Session.as_view()),
]
